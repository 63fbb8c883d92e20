import { NAMES, useAddressed } from "../address";
import { rankedTags } from "../columns";
import { WeightChanges } from "../compare/WeightChanges";
import { bestOf, DirectionButton } from "../direction";
import { bytes, moment, number } from "../format";
import { Card, useParts } from "../parts";
import type { RunProps } from "./details";
import { NotLogged } from "./Missing";
import { t } from "./strings";

export function Checkpoints({ name, details: { checkpoints } }: RunProps) {
  const [ticked, setTicked] = useAddressed("ticked", NAMES);
  const [part, more] = useParts(checkpoints.toReversed(), 15);
  if (!checkpoints.length) return <NotLogged name={name} topic="checkpoints" />;
  const tags = rankedTags(checkpoints.map((saved) => Object.keys(saved.metrics ?? {}))).slice(0, 8);
  const best = tags.map((tag) =>
    bestOf(
      tag,
      checkpoints.map((saved) => saved.metrics?.[tag]),
    ),
  );
  const ours = checkpoints.filter((saved) => saved.number !== undefined);
  const pair = ours.filter((saved) => ticked.includes(`${saved.number}`));
  const tick = (own: string) =>
    setTicked(ticked.includes(own) ? ticked.filter((each) => each !== own) : [...ticked.slice(-1), own]);
  return (
    <>
      <Card
        title={t().tabs.checkpoints}
        hint={ours.length > 1 ? t().tickTwo : ours.length ? undefined : t().foreignCheckpoints}
      >
        <div class="run-table">
          <table class="table">
            <thead>
              <tr>
                <th class="tick" />
                <th class="figure">{t().step}</th>
                <th class="figure">{t().epoch}</th>
                {tags.map((tag) => (
                  <th key={tag} class="figure">
                    <DirectionButton tag={tag} />
                    {tag}
                  </th>
                ))}
                <th>{t().saved}</th>
                <th>{t().file}</th>
              </tr>
            </thead>
            <tbody>
              {part.map((saved) => (
                <tr key={saved.path} class={pair.includes(saved) ? "picked" : undefined}>
                  <td class="tick">
                    {saved.number !== undefined && (
                      <input
                        type="checkbox"
                        aria-label={t().atStep(number(saved.step))}
                        checked={pair.includes(saved)}
                        onChange={() => tick(`${saved.number}`)}
                      />
                    )}
                  </td>
                  <td class="figure">{number(saved.step)}</td>
                  <td class="figure">{number(saved.epoch)}</td>
                  {tags.map((tag, at) => (
                    <td
                      key={tag}
                      class={best[at] !== undefined && saved.metrics?.[tag] === best[at] ? "figure best" : "figure"}
                    >
                      {number(saved.metrics?.[tag])}
                    </td>
                  ))}
                  <td class="muted">{moment(saved.time)}</td>
                  <td class="mono" title={saved.path}>
                    {String(saved.path).split(/[/\\]/).at(-1)} {saved.bytes ? `(${bytes(saved.bytes)})` : ""}
                  </td>
                </tr>
              ))}
            </tbody>
          </table>
        </div>
        {more}
      </Card>
      {pair.length === 2 && (
        <WeightChanges first={{ run: name, saved: pair[0] }} second={{ run: name, saved: pair[1] }} />
      )}
    </>
  );
}
