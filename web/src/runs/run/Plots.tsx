import { route } from "../../shell/route";
import { Chart } from "../charts/Chart";
import { ChartControls } from "../charts/Controls";
import type { LineSource } from "../charts/lines";
import { isOneChart, isSought, tagSearch, titleOfChart } from "../charts/tags";
import { Card, useParts } from "../parts";
import {
  type Finding,
  marksOf,
  type PlotPlan,
  plotTitle,
  type RunProps,
  showsTag,
  sourcesOf,
  startsLogarithmic,
} from "./details";
import { NotLogged, Questions } from "./Missing";
import { t } from "./strings";

const PLOTTED = ["loss", "held_out", "learning_rate", "gradient_norm", "update_ratio"];

export function Plots({ name, details }: RunProps) {
  if (!details.plots.length) return <NotLogged name={name} topic="loss" />;
  const plots = details.plots
    .map((plot) =>
      isSought(plotTitle(plot)) ? plot : { ...plot, lines: plot.lines.filter(({ tag }) => isSought(tag)) },
    )
    .filter((plot) => plot.lines.length);
  const missing = details.missing.filter((topic) => PLOTTED.includes(topic));
  return (
    <>
      <ChartControls />
      {isOneChart.value && plots.length > 0 && <OneChart name={name} details={details} plots={plots} />}
      {!isOneChart.value &&
        (["training", "optimizer", "other"] as const).map((section) => (
          <Section
            key={section}
            name={name}
            details={details}
            title={t().sections[section]}
            plots={plots.filter((plot) => plot.section === section)}
          />
        ))}
      {!plots.length && <p class="run-hint">{t().noTag}</p>}
      {missing.length > 0 && !tagSearch.value && (
        <Card title={t().unanswered}>
          <Questions name={name} topics={missing} />
        </Card>
      )}
    </>
  );
}

function OneChart({ name, details, plots }: RunProps & { plots: PlotPlan[] }) {
  const lines = plots.flatMap((plot) => plot.lines.map((line) => ({ ...line, label: line.tag })));
  const tags = [...new Set(lines.map(({ tag }) => tag))];
  const marks = marksOf(
    name,
    details.findings.filter(({ tag }) => tags.includes(tag ?? "")),
  );
  return (
    <div class="chart-grid">
      <Chart title={titleOfChart(tags)} sources={sourcesOf(name, { lines })} marks={marks} focused />
    </div>
  );
}

function Section({ title, plots, ...run }: RunProps & { title: string; plots: PlotPlan[] }) {
  const isFocused = (plot: PlotPlan) => showsTag(plot, route.value.tag);
  const [part, more] = useParts(
    plots.toSorted((a, b) => +isFocused(b) - +isFocused(a)),
    36,
  );
  if (!plots.length) return null;
  return (
    <>
      <h2 class="runs-section">{title}</h2>
      <div class="chart-grid strip">
        {part.map((plot) => (
          <RunChart key={plot.key} {...run} plot={plot} focused={isFocused(plot)} />
        ))}
      </div>
      {more}
    </>
  );
}

interface ChartProps extends RunProps {
  plot: PlotPlan;
  findings?: Finding[];
  /** Another run's lines, to hold this one's against. */
  beside?: LineSource[];
  focused?: boolean;
}

export function RunChart(props: ChartProps) {
  const { name, details, plot, beside = [], focused } = props;
  const findings = props.findings ?? details.findings.filter(({ tag }) => showsTag(plot, tag));
  return (
    <Chart
      title={plotTitle(plot)}
      sources={[...beside, ...sourcesOf(name, plot)]}
      marks={marksOf(name, findings)}
      log={startsLogarithmic(plot, details.findings)}
      focused={focused}
    />
  );
}
