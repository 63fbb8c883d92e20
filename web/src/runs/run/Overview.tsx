import { useMemo } from "preact/hooks";
import { Icon } from "../../shell/Icon";
import { translated } from "../../shell/messages";
import { byName, type Row, rows } from "../catalog";
import { palette } from "../colors";
import { label } from "../columns";
import { flatten, number, shown } from "../format";
import { compareLink, runLink } from "../links";
import { Card, Code, Notice, titleOf, toneOf, useParts } from "../parts";
import { type Details, type Finding, type RunProps, showsTag } from "./details";
import { HistogramCard } from "./Histograms";
import { Questions } from "./Missing";
import { Notes } from "./Notes";
import { RunChart } from "./Plots";
import { t } from "./strings";
import { type Apart, suspectsOf } from "./suspects";

export function Overview({ name, details }: RunProps) {
  const row = byName.value?.get(name) as Row;
  const { config = {}, metrics: _, error, ...lineage } = details.lineage;
  const apart = useMemo(() => (row.findings.length ? suspectsOf(row, rows.value) : undefined), [rows.value]);
  return (
    <div class="run-overview">
      <div class="run-stack">
        {error !== undefined && <Notice tone="danger">{t().endedWith(String(error))}</Notice>}
        {details.problems.map((problem) => (
          <Notice key={problem}>{translated(problem)}</Notice>
        ))}
        {details.findings.map((finding) => (
          <FindingCard key={finding.kind} name={name} details={details} finding={finding} peer={apart?.peer} />
        ))}
        {!details.findings.length && <Quiet name={name} details={details} />}
        {details.missing.length > 0 && (
          <Card title={t().unanswered}>
            <Questions name={name} topics={details.missing} />
          </Card>
        )}
      </div>
      <aside class="run-stack">
        {apart && <Suspects name={name} {...apart} />}
        <Facts title={t().lastValues} facts={Object.entries(row.metrics).map(([tag, last]) => [tag, number(last)])} />
        <Facts title={t().config} facts={flatten(config as object)} />
        <Card title={t().notes}>
          <Notes row={row} />
        </Card>
        <Facts title={t().lineage} facts={lineageFacts(lineage)} />
      </aside>
    </div>
  );
}

function FindingCard({ name, details, finding, peer }: RunProps & { finding: Finding; peer?: Row }) {
  const { tag, layer, step, operator, batch } = finding;
  const plot = details.plots.find((each) => showsTag(each, tag));
  const histogram = histogramFor(finding, details);
  const place = { tag: tag ?? undefined, step: String(step) };
  const beside =
    peer && tag
      ? [{ run: peer.name, tag, label: t().peerLine(peer.name), color: palette.value.border, isBackdrop: true }]
      : [];
  const before = details.checkpoints.findLast((saved) => (saved.step ?? step) < step);
  const resumes = before && /nonfinite|divergence|spike|exploding/.test(finding.kind);
  return (
    <section class={`run-card run-finding ${toneOf(finding.kind)}`} aria-label={titleOf(finding)}>
      <div class="run-finding-text">
        <h2>
          <Icon name="warning" size={18} />
          {titleOf(finding)}
        </h2>
        <p class="run-chips">
          <span class="chip">{t().atStep(number(step))}</span>
          {layer && <span class="chip mono">{layer}</span>}
          {operator && <span class="chip mono">{operator}</span>}
        </p>
        <p>{translated(finding.evidence)}</p>
        <h4>{t().tryNext}</h4>
        <p>{translated(finding.advice)}</p>
        {resumes && <p class="run-hint">{t().goBack(number(before.step))}</p>}
        {resumes && <Code text={`layerglass.watch(…, resume=${JSON.stringify(before.path)})`} />}
        {batch && <p class="run-hint">{t().batchKept}</p>}
        {batch && <Code text={`layerglass diff model.py:good model.py:suspect --input ${quoted(batch)}`} />}
        <p class="run-chips">
          {plot && <Step href={runLink(name, { tab: "plots", ...place })} text={t().openChart} />}
          {layer && (
            <Step
              href={runLink(name, { tab: "graph", layer, operator: operator ?? undefined, ...place })}
              text={t().showLayer}
            />
          )}
          {histogram && <Step href={runLink(name, { tab: "histograms", tag: histogram })} text={t().showHistogram} />}
          {finding.kind === "starved_loader" && <Step href={runLink(name, { tab: "data" })} text={t().showPipeline} />}
          {finding.kind === "overfitting" && (
            <Step href={runLink(name, { tab: "checkpoints" })} text={t().tabs.checkpoints} />
          )}
        </p>
      </div>
      {plot && <RunChart name={name} details={details} plot={plot} findings={[finding]} beside={beside} />}
      {!plot && histogram && <HistogramCard name={name} tag={histogram} />}
    </section>
  );
}

const quoted = (path: string) => (/^[\w./-]+$/.test(path) ? path : `'${path.replaceAll("'", "'\\''")}'`);

function histogramFor({ tag, layer, kind }: Finding, { logged }: Details): string | undefined {
  const family = /gradients/.test(kind) ? "gradients" : /activations/.test(kind) ? "activations" : "parameters";
  return [tag, `${family}/${layer}`].find((each): each is string => !!each && logged.histogram.includes(each));
}

function Step({ href, text }: { href: string; text: string }) {
  return (
    <a class="button" href={href}>
      {text}
      <Icon name="right" size={12} />
    </a>
  );
}

function Quiet({ name, details }: RunProps) {
  const isChecked = details.loss !== null;
  return (
    <>
      <section class={isChecked ? "run-card run-quiet good" : "run-card run-quiet"}>
        <Icon name={isChecked ? "check" : "help"} size={22} />
        <div>
          <h2>{isChecked ? t().noFindings : t().nothingToCheck}</h2>
          <p>{details.missing.length ? t().someUnchecked : t().allChecked}</p>
        </div>
      </section>
      <div class="chart-grid">
        {details.plots.slice(0, 4).map((plot) => (
          <RunChart key={plot.key} name={name} details={details} plot={plot} />
        ))}
      </div>
    </>
  );
}

function Suspects({ name, peer, peers, suspects }: Apart & { name: string }) {
  const lone = suspects.filter(({ alone }) => alone);
  const hint = lone.length
    ? t().apartHint(peers)
    : suspects.length
      ? t().combinationHint(peer.name)
      : t().sameHint(peer.name);
  return (
    <Card title={t().apart} hint={hint}>
      {suspects.length > 0 && (
        <table class="table run-suspects">
          <thead>
            <tr>
              <th>{t().setting}</th>
              <th>{t().thisRun}</th>
              <th>{t().quietRuns}</th>
            </tr>
          </thead>
          <tbody>
            {(lone.length ? lone : suspects).slice(0, 6).map(({ column, value, others, alone }) => (
              <tr key={column}>
                <td>{wholeParts(label(column), /(?<=[._])/)}</td>
                <td>{alone ? <mark>{shown(value)}</mark> : shown(value)}</td>
                <td>{wholeParts(rangeOf(others), /( )/)}</td>
              </tr>
            ))}
          </tbody>
        </table>
      )}
      <p class="run-actions">
        <a class="button primary" href={compareLink([peer.name, name])}>
          <span>{t().compareWith(peer.name)}</span>
        </a>
      </p>
    </Card>
  );
}

/** A narrow cell then breaks its line between the parts, and not inside a word or 1e-4. */
function wholeParts(text: string, boundary: RegExp) {
  return text.split(boundary).map((part, at) => (part === " " ? part : <span key={at}>{part}</span>));
}

function rangeOf(values: unknown[]): string {
  const numbers = values.filter((value) => typeof value === "number").sort((a, b) => a - b);
  if (numbers.length === values.length && values.length > 2) return `${shown(numbers[0])} – ${shown(numbers.at(-1))}`;
  const listed = numbers.length === values.length ? numbers : values;
  return listed.slice(0, 3).map(shown).join(", ") + (values.length > 3 ? ", …" : "");
}

/** Package versions are many, so they come last. */
function lineageFacts({ packages = {}, ...rest }: Record<string, unknown>): [string, unknown][] {
  return [...flatten(rest).sort(([a], [b]) => +a.includes(".") - +b.includes(".")), ...flatten({ packages })];
}

function Facts({ title, facts }: { title: string; facts: [string, unknown][] }) {
  const [part, more] = useParts(
    facts.filter(([, fact]) => fact !== null),
    12,
  );
  if (!part.length) return null;
  return (
    <Card title={title}>
      <dl class="run-facts">
        {part.map(([key, fact]) => (
          <div key={key}>
            <dt>{key}</dt>
            <dd>{shown(fact)}</dd>
          </div>
        ))}
      </dl>
      {more}
    </Card>
  );
}
