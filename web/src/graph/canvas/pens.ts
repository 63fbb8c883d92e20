/** The screen, a PNG and an SVG are drawn by the same code, each with its own pen. */

export interface Paint {
  fill?: string;
  stroke?: string;
  width?: number;
  dashed?: boolean;
  opacity?: number;
}

export interface Lettering {
  size: number;
  colour: string;
  bold?: boolean;
  end?: boolean;
  /** The colour around the letters, where they may lie on a line. */
  halo?: string;
  opacity?: number;
}

export interface Pen {
  shape(path: string, paint: Paint): void;
  /** `y` is the middle of the line. */
  text(text: string, x: number, y: number, lettering: Lettering): void;
}

// The server sizes the boxes for these widths.
const FONT = "Helvetica, Arial, 'Liberation Sans', 'Noto Sans CJK SC', 'PingFang SC', 'Microsoft YaHei', sans-serif";
const DASH = [4, 3];
const BASELINE = 0.35;
const ruler = document.createElement("canvas").getContext("2d") as CanvasRenderingContext2D;
const widths = new Map<string, number>();

const fontOf = (size: number, bold?: boolean) => `${bold ? "bold " : ""}${size}px ${FONT}`;

export function textWidth(text: string, size: number, bold?: boolean): number {
  const key = `${size}${bold}${text}`;
  if (!widths.has(key)) {
    ruler.font = fontOf(size, bold);
    widths.set(key, ruler.measureText(text).width);
  }
  return widths.get(key) ?? 0;
}

/** Finding and loading the fonts takes tens of milliseconds, which pass best while the server reads the model. */
export function loadFonts(): void {
  for (const bold of [false, true]) textWidth("layerglass ×–…", 12, bold);
}

export function canvasPen(context: CanvasRenderingContext2D): Pen {
  let font = "";
  context.lineJoin = "round";
  return {
    shape(path, { fill, stroke, width = 1, dashed, opacity = 1 }) {
      const outline = new Path2D(path);
      context.globalAlpha = opacity;
      if (fill) {
        context.fillStyle = fill;
        context.fill(outline);
      }
      if (stroke) {
        Object.assign(context, { strokeStyle: stroke, lineWidth: width });
        context.setLineDash(dashed ? DASH : []);
        context.stroke(outline);
      }
    },
    text(text, x, y, { size, colour, bold, end, halo, opacity = 1 }) {
      if (font !== fontOf(size, bold)) context.font = font = fontOf(size, bold);
      Object.assign(context, { globalAlpha: opacity, textAlign: end ? "right" : "left", fillStyle: colour });
      if (halo) {
        Object.assign(context, { strokeStyle: halo, lineWidth: 3 });
        context.setLineDash([]);
        context.strokeText(text, x, y + BASELINE * size);
      }
      context.fillText(text, x, y + BASELINE * size);
    },
  };
}

export function svgElement(parent: Element | undefined, name: string, attributes: Record<string, unknown>): Element {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) if (value !== undefined) element.setAttribute(key, `${value}`);
  return parent?.appendChild(element) ?? element;
}

export function svgPen(parent: Element): Pen {
  const group = svgElement(parent, "g", { "font-family": FONT, "stroke-linejoin": "round" });
  return {
    shape(d, { fill = "none", stroke, width, dashed, opacity }) {
      const dashes = dashed ? DASH.join(" ") : undefined;
      svgElement(group, "path", { d, fill, stroke, opacity, "stroke-width": width, "stroke-dasharray": dashes });
    },
    text(text, x, y, { size, colour, bold, end, halo, opacity }) {
      const style = {
        "font-size": size,
        "font-weight": bold ? "bold" : undefined,
        "text-anchor": end ? "end" : undefined,
      };
      const outline = halo ? { stroke: halo, "stroke-width": 3, "paint-order": "stroke" } : {};
      const place = { x, y: y + BASELINE * size };
      svgElement(group, "text", { ...place, fill: colour, opacity, ...style, ...outline }).textContent = text;
    },
  };
}
