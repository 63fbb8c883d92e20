import { useRef } from "preact/hooks";
import { post, useLoad } from "../../shell/api";
import { NAME, useAddressed } from "../address";
import { type Row, versionOf } from "../catalog";
import { emphasis } from "../charts/settings";
import { cell, label } from "../columns";
import { shown } from "../format";
import { runLink } from "../links";
import { Bar, Card } from "../parts";
import { useSize } from "../sizing";
import { dimensionOf, shortened } from "./dimensions";
import { t } from "./strings";

interface Weighed {
  settings: {
    key: string;
    share: number;
    evidence: "likely" | "possible" | "none" | "unknown";
    /** The correlation of ranks, for a number. */
    trend: number | null;
    confounded: string[];
  }[];
  runs: number;
  nan: number;
  fewest: number;
}

interface Props {
  rows: Row[];
  settings: string[];
  metric: string;
  colorOf(row: Row): string;
}

/** While a range is being dragged, nothing is asked. */
const REST_MS = 120;

export function Importance({ rows, settings, metric, colorOf }: Props) {
  const [wanted, setWanted] = useAddressed("setting", NAME);
  const question = {
    runs: rows.toSorted((a, b) => (a.name < b.name ? -1 : 1)).map(({ id }) => id),
    settings,
    metric: label(metric),
  };
  const { data, error } = useLoad(
    async (signal) => {
      await new Promise((resolve) => setTimeout(resolve, REST_MS));
      return signal.aborted ? undefined : post<Weighed>("runs/importance", question);
    },
    [JSON.stringify(question), versionOf(rows.map(({ name }) => name))],
  );
  const setting = settings.find((column) => column === wanted) ?? data?.settings[0]?.key ?? settings[0];
  const explained = data?.settings.length ? t().mattersHint(data.runs) : data && t().tooFew(data.fewest);
  return (
    <div class="run-halves">
      <Card
        title={t().matters(label(metric))}
        hint={error?.message ?? (data?.nan ? `${explained} ${t().leftOut(data.nan)}` : explained)}
      >
        <div class="run-importance">
          {data?.settings.map(({ key, share, evidence, trend, confounded }) => {
            const isTelling = evidence === "likely" || evidence === "possible";
            const leaning =
              isTelling && Math.abs(trend ?? 0) > 0.5 && t().trends[(trend as number) > 0 ? "up" : "down"];
            return (
              <button key={key} type="button" aria-pressed={key === setting} onClick={() => setWanted(key)}>
                <span title={label(key)}>
                  <strong>{label(key)}</strong>{" "}
                  <small>
                    {[leaning, confounded.length > 0 && t().confounded(confounded.map(label).join(", "))]
                      .filter(Boolean)
                      .join("; ")}
                  </small>
                </span>
                <Bar share={share} color={isTelling ? undefined : "var(--border-strong)"} />
                <b>{evidence === "unknown" ? "" : `${Math.round(100 * share)}%`}</b>
                <span class={evidence === "likely" ? "chip good" : "chip"}>{t().evidence[evidence]}</span>
              </button>
            );
          })}
        </div>
      </Card>
      {setting && (
        <Card title={t().against(label(metric), label(setting))}>
          <Scatter rows={rows} across={setting} up={metric} colorOf={colorOf} />
        </Card>
      )}
    </div>
  );
}

function Scatter({ rows, across, up, colorOf }: Pick<Props, "rows" | "colorOf"> & { across: string; up: string }) {
  const area = useRef<HTMLDivElement>(null);
  const { width, height } = useSize(area);
  const [horizontal, vertical] = [dimensionOf(across, rows), dimensionOf(up, rows)];
  const x = (place: number) => 76 + place * (width - 110);
  const y = (place: number) => height - 34 - place * (height - 46);
  return (
    <div ref={area} class="chart-area run-scatter">
      <svg
        class="run-drawing"
        width={width}
        height={height}
        aria-label={t().against(label(up), label(across))}
        onPointerLeave={() => (emphasis.value = undefined)}
      >
        {vertical.ticks.map((tick) => (
          <g key={tick.place} transform={`translate(0 ${y(tick.place)})`}>
            <path class="rule" d={`M60 0H${width - 14}`} />
            <text x={52} y={4} text-anchor="end">
              {tick.label}
            </text>
          </g>
        ))}
        {horizontal.ticks.map((tick) => (
          <text key={tick.place} x={x(tick.place)} y={height - 10} text-anchor="middle">
            {shortened(tick.label, 12)}
          </text>
        ))}
        {rows.map((row) => (
          <a key={row.name} href={runLink(row.name)} tabIndex={-1} onPointerEnter={() => (emphasis.value = row.name)}>
            <title>{`${row.name}: ${shown(cell(row, across))}, ${shown(cell(row, up))}`}</title>
            <circle
              cx={x(horizontal.placeOf(row))}
              cy={y(vertical.placeOf(row))}
              r={rows.length > 60 ? 3 : 5.5}
              fill={colorOf(row)}
            />
          </a>
        ))}
      </svg>
    </div>
  );
}
