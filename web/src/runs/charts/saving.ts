import { apiUrl, respond } from "../../shell/api";
import { download } from "../../shell/download";
import { idOf } from "../catalog";
import { palette } from "../colors";
import { drawChart, drawDot, penFor } from "./draw";
import type { Frame } from "./frame";
import { isEarlierPass, type Line, type LineSource, type Mark } from "./lines";

const fileName = (title: string) => title.replace(/[^\p{L}\p{N}.-]+/gu, "_");

/** Every point, whatever the chart shows. */
export async function saveCsv(title: string, sources: LineSource[]): Promise<void> {
  const lines = sources.map(({ run, tag, rank }) => ({ run: idOf(run), tag, rank }));
  const response = await respond(apiUrl("runs/points"), { method: "POST", body: JSON.stringify({ lines }) });
  download(`${fileName(title)}.csv`, await response.blob());
}

export function savePicture(title: string, frame: Frame, lines: Line[], marks: Mark[]): void {
  const [heading, row, perRow] = [34, 18, 4];
  const named = lines.filter((line) => !isEarlierPass(line)).slice(0, 10 * perRow);
  const canvas = document.createElement("canvas");
  const height = heading + frame.height + 12 + row * Math.ceil(named.length / perRow);
  const pen = penFor(canvas, frame.width, height, 2);
  const { surface, text, font } = palette.value;
  pen.fillStyle = surface;
  pen.fillRect(0, 0, frame.width, height);
  pen.textBaseline = "middle";
  named.forEach(({ label, color }, index) => {
    const room = (frame.right - frame.left) / perRow;
    const [x, y] = [
      frame.left + (index % perRow) * room,
      heading + frame.height + 12 + row * Math.floor(index / perRow),
    ];
    drawDot(pen, x, y, 4, color);
    pen.fillStyle = text;
    pen.fillText(label, x + 9, y, room - 20);
  });
  pen.save();
  pen.font = `600 14px ${font}`;
  pen.fillText(title, 14, 20);
  pen.restore();
  pen.translate(0, heading);
  drawChart(pen, frame, lines, marks);
  canvas.toBlob((picture) => picture && download(`${fileName(title)}.png`, picture));
}
