import { useState } from "preact/hooks";
import { Empty } from "../../shell/States";
import { number } from "../format";
import { Code } from "../parts";
import { useDetails } from "../run/details";
import { lineFor } from "../run/remedies";
import { t } from "./strings";
import { WeightChanges } from "./WeightChanges";

export function CheckpointPair({ names }: { names: string[] }) {
  const first = useSide(t().first, names, names[0], names.length > 1 ? -1 : 0);
  const second = useSide(t().second, names, names[1] ?? names[0], -1);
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

function useSide(label: string, names: string[], initial: string, usual: number) {
  const [run, setRun] = useState(initial);
  const [path, setPath] = useState<string>();
  const { data, error } = useDetails(run);
  const all = data?.checkpoints.filter((each) => each.number !== undefined);
  const saved = all?.find((each) => each.path === path) ?? all?.at(usual);
  const picker = (
    <fieldset class="run-picker" aria-label={label}>
      <RunSelect label={label} names={names} run={run} onChange={setRun} />
      <select
        class="field"
        aria-label={t().tabs.checkpoints}
        value={saved?.path}
        disabled={!saved}
        onChange={(event) => setPath(event.currentTarget.value)}
      >
        {all?.map((each) => (
          <option key={each.path} value={each.path}>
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
