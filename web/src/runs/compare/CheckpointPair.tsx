import { Empty } from "../../shell/States";
import { NAME, useAddressed, WHOLE } from "../address";
import { number } from "../format";
import { Code } from "../parts";
import { useDetails } from "../run/details";
import { lineFor } from "../run/remedies";
import { t } from "./strings";
import { WeightChanges } from "./WeightChanges";

export function CheckpointPair({ names }: { names: string[] }) {
  const first = useSide("first", names, names.length > 1 ? -1 : 0);
  const second = useSide("second", names, -1);
  return (
    <>
      <div class="runs-toolbar">
        {first.picker}
        {second.picker}
      </div>
      {first.side && second.side && <WeightChanges first={first.side} second={second.side} />}
      {(first.hasNone || second.hasNone) && (
        <Empty title={t().noCheckpoints}>
          <Code text={lineFor("checkpoints", "layerglass") as string} />
        </Empty>
      )}
    </>
  );
}

type Side = "first" | "second";

/** Which of the compared runs is on that side. */
export function useRunOn(side: Side, names: string[]): [string, (run: string) => void] {
  const [wanted, setWanted] = useAddressed(side, NAME);
  const usual = side === "first" ? names[0] : (names[1] ?? names[0]);
  return [names.find((name) => name === wanted) ?? usual, setWanted];
}

function useSide(side: Side, names: string[], usual: number) {
  const label = t()[side];
  const [run, setRun] = useRunOn(side, names);
  const [wanted, setWanted] = useAddressed(`${side}.${run}`, WHOLE);
  const { data, error } = useDetails(run);
  const all = data?.checkpoints.filter((each) => each.number !== undefined);
  const saved = all?.find((each) => each.number === wanted) ?? all?.at(usual);
  const picker = (
    <fieldset class="run-picker" aria-label={label}>
      <RunSelect label={label} names={names} run={run} onChange={setRun} />
      <select
        class="field"
        aria-label={t().tabs.checkpoints}
        value={saved?.number}
        disabled={!saved}
        onChange={(event) => setWanted(Number(event.currentTarget.value))}
      >
        {all?.map((each) => (
          <option key={each.path} value={each.number}>
            {t().atStep(number(each.step))}
          </option>
        ))}
      </select>
    </fieldset>
  );
  return { picker, side: saved && { run, saved }, hasNone: !!error || all?.length === 0 };
}

export function RunSelect(props: { label: string; names: string[]; run: string; onChange(run: string): void }) {
  return (
    <label class="run-picker">
      <span class="muted">{props.label}</span>
      <select class="field" value={props.run} onChange={(event) => props.onChange(event.currentTarget.value)}>
        {props.names.map((name) => (
          <option key={name} value={name}>
            {name}
          </option>
        ))}
      </select>
    </label>
  );
}
