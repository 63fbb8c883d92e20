import { download } from "../../shell/download";
import { translated } from "../../shell/messages";
import { inkOn, palette } from "../palette";
import { t } from "../strings";
import type { View } from "../view";
import { paintScene } from "./paint";
import { canvasPen, type Pen, svgElement, svgPen, textWidth } from "./pens";
import { grown, rounded } from "./shapes";
import type { Stage } from "./stage";

const [MARGIN, BETWEEN, ROW] = [24, 96, 22];
// Browsers refuse larger canvases.
const [LONGEST_SIDE, MOST_PIXELS] = [16_000, 60e6];

const [SENTENCE, SENTENCE_ROW, NARROWEST, MOST_CULPRITS] = [12, 17, 560, 8];

/** The verdict and each culprit with its cause, so that the picture can be sent on alone. */
function findingsOf({ sheet: { report } }: View): { text: string; bold?: boolean }[] {
  if (!report) return [];
  const steps = report.culprits.length
    ? report.culprits.map((culprit) => ({ ...culprit, why: culprit.explanation }))
    : report.contributors.flatMap((step) => (step.cause ? [{ ...step, why: step.cause.text }] : []));
  return [
    { text: `${t().verdicts[report.verdict]}: ${translated(report.headline)}`, bold: true },
    ...steps.slice(0, MOST_CULPRITS).flatMap(({ node, why, cause }, at) => {
      const causes = cause && !why.includes(cause.text) ? [cause.text] : [];
      return [{ text: `${at + 1}. ${node}`, bold: true }, ...[why, ...causes].map((text) => ({ text }))];
    }),
    ...(steps.length > MOST_CULPRITS ? [{ text: t().more(`${steps.length - MOST_CULPRITS}`) }] : []),
  ];
}

/** Chinese may break after any character. */
function wrapped(text: string, width: number, bold?: boolean): string[] {
  const rows = [""];
  for (const word of text.split(/(?<=[ \u3001-\u9fff])/)) {
    if (rows.at(-1) && textWidth(rows.at(-1) + word, SENTENCE, bold) > width) rows.push("");
    rows[rows.length - 1] += word;
  }
  return rows;
}

/** The whole of each side as it is now opened and coloured, under the findings and a legend. */
export function exportPicture(view: View, stages: Stage[], format: "svg" | "png", name: string): void {
  const shown = stages.flatMap(({ scene, style }) => (scene && style ? [{ scene, style }] : []));
  const { canvas: background } = palette();
  const bands = view.overlay.value.bands.map((band) => ({ ...band, label: `${band.name ?? ""} ${band.label}`.trim() }));
  const legendWidth = bands.reduce((sum, band) => sum + textWidth(band.label, 11) + 34, 0);
  const lefts = shown.map((_, at) =>
    shown.slice(0, at).reduce((sum, { scene }) => sum + scene.width + BETWEEN, MARGIN),
  );
  const findings = findingsOf(view);
  const rights = shown.map(({ scene }, at) => lefts[at] + scene.width + BETWEEN);
  const width = Math.max(...rights, legendWidth + 2 * MARGIN, findings.length ? NARROWEST : 0);
  const rows = findings.flatMap(({ text, bold }) =>
    wrapped(text, Math.min(width, 2 * NARROWEST) - 2 * MARGIN, bold).map((row) => ({ row, bold })),
  );
  const legendTop = 12 + (rows.length && SENTENCE_ROW * rows.length + 10);
  const top = legendTop + 12 + ROW * (+(bands.length > 0) + +(shown.length > 1));
  const height = top + Math.max(...shown.map(({ scene }) => scene.height)) + MARGIN;

  const paint = (penAt: (x: number, y: number) => Pen) => {
    const pen = penAt(0, 0);
    const colour = inkOn(background)[0];
    pen.shape(rounded({ x: 0, y: 0, width, height }, 0), { fill: background });
    rows.forEach(({ row, bold }, at) => {
      pen.text(row, MARGIN, 20 + SENTENCE_ROW * at, { size: SENTENCE, colour, bold });
    });
    bands.reduce((x, { label, colour: fill, dashed }) => {
      pen.shape(rounded({ x, y: legendTop, width: 12, height: 12 }, 3), { fill, stroke: palette().outline, dashed });
      pen.text(label, x + 17, legendTop + 6, { size: 11, colour });
      return x + textWidth(label, 11) + 34;
    }, MARGIN);
    shown.forEach(({ scene, style }, side) => {
      const own = penAt(lefts[side], top);
      if (shown.length > 1) own.text(t().sides[side], 0, -ROW, { size: 13, bold: true, colour });
      paintScene(own, scene, style, grown({ x: 0, y: 0, ...scene }, MARGIN), 1);
    });
  };

  if (format === "svg") {
    const svg = svgElement(undefined, "svg", { width, height, viewBox: `0 0 ${width} ${height}` });
    paint((x, y) => svgPen(svgElement(svg, "g", { transform: `translate(${x} ${y})` })));
    download(`${name}.svg`, new Blob([new XMLSerializer().serializeToString(svg)], { type: "image/svg+xml" }));
    return;
  }
  const scale = Math.min(2, LONGEST_SIDE / Math.max(width, height), Math.sqrt(MOST_PIXELS / (width * height)));
  const canvas = Object.assign(document.createElement("canvas"), { width: width * scale, height: height * scale });
  const context = canvas.getContext("2d") as CanvasRenderingContext2D;
  paint((x, y) => {
    context.setTransform(scale, 0, 0, scale, x * scale, y * scale);
    return canvasPen(context);
  });
  canvas.toBlob((blob) => blob && download(`${name}.png`, blob));
}
