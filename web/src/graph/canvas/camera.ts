import type { Box, Rect, Scene } from "../types";
import { overlap } from "./shapes";

const MARGIN = 28;
const [FULL_VIEW, MOST_STARTS] = [8, 60];
const [SMALLEST, LARGEST] = [0.02, 4];
const [READABLE, ROOMY] = [0.8, 1.15];

/** A point of the scene appears at `point * scale + offset`. */
export class Camera {
  x = 0;
  y = 0;
  scale = 1;
  width = 0;
  height = 0;
  private whenSized?: () => void;

  constructor(private readonly onMove: () => void) {}

  get sight(): Rect {
    return { ...this.toScene(0, 0), width: this.width / this.scale, height: this.height / this.scale };
  }

  toScene(x: number, y: number) {
    return { x: (x - this.x) / this.scale, y: (y - this.y) / this.scale };
  }

  toScreen({ x, y, width, height }: Rect): Rect {
    const { scale } = this;
    return { x: x * scale + this.x, y: y * scale + this.y, width: width * scale, height: height * scale };
  }

  resize(width: number, height: number): void {
    const grew = this.width ? width - this.width : 0;
    Object.assign(this, { width, height });
    this.move(grew / 2, 0);
    this.whenSized?.();
  }

  move(dx: number, dy: number): void {
    this.x += dx;
    this.y += dy;
    this.onMove();
  }

  /** The point under (x, y) stays where it is. */
  zoom(factor: number, x = this.width / 2, y = this.height / 2): void {
    const before = this.toScene(x, y);
    this.scale = Math.min(Math.max(this.scale * factor, Math.min(SMALLEST, this.scale)), LARGEST);
    this.move(x - before.x * this.scale - this.x, y - before.y * this.scale - this.y);
  }

  centre(x: number, y: number): void {
    this.move(this.width / 2 - x * this.scale - this.x, this.height / 2 - y * this.scale - this.y);
  }

  fit(scene: Scene): void {
    const [across, down] = [this.width - 2 * MARGIN, this.height - 2 * MARGIN];
    this.scale = Math.max(Math.min(across / scene.width, down / scene.height, ROOMY), 1e-3);
    this.centre(scene.width / 2, scene.height / 2);
  }

  /** All of the scene if it can then be read. Otherwise the part around `focus`, or where the data comes in. */
  start(scene: Scene, focus?: Box, input?: Box): void {
    // A page in a hidden tab or frame has no size yet.
    this.whenSized = this.width && this.height ? undefined : () => this.start(scene, focus, input);
    if (this.whenSized) return;
    this.fit(scene);
    if (this.scale >= READABLE) return;
    this.scale = Math.min(Math.max((this.width - 2 * MARGIN) / scene.width, READABLE), 1);
    if (focus) this.bring(scene, focus);
    else this.bringFirstFullView(scene, input);
  }

  /** An input or a stray node may lie far from all others, and a view of it alone would seem empty. */
  private bringFirstFullView(scene: Scene, input?: Box): void {
    const leaves = scene.boxes.filter((box) => box.kind !== "frame").sort((a, b) => a.y - b.y);
    const starts = [...(input ? [input] : []), ...leaves.slice(0, MOST_STARTS)];
    const counts = starts.map((box) => {
      this.bring(scene, box);
      const { sight } = this;
      return leaves.filter((other) => overlap(other, sight)).length;
    });
    const enough = Math.min(Math.max(...counts) / 2, FULL_VIEW);
    this.bring(scene, starts[counts.findIndex((count) => count >= enough)]);
  }

  /** Does nothing if the box is in sight already. */
  show(scene: Scene, box: Box): void {
    const { x, y, width, height } = this.toScreen(box);
    const inSight =
      x >= 0 && y >= 0 && x + Math.min(width, 200) <= this.width && y + Math.min(height, 60) <= this.height;
    if (inSight && this.scale >= READABLE / 2) return;
    this.scale = Math.max(this.scale, READABLE);
    this.bring(scene, box);
  }

  /** As near to the middle as is possible without showing more emptiness than scene. */
  private bring(scene: Scene, box: Box): void {
    const { width, height } = this.sight;
    const within = (wanted: number, extent: number, span: number) => {
      const half = span / 2 - MARGIN / this.scale;
      return extent <= 2 * half ? extent / 2 : Math.min(Math.max(wanted, half), extent - half);
    };
    const y = box.y + Math.min(box.height, 0.6 * height) / 2;
    // The middle of a wide frame is often empty, and its title stands over its first member.
    const x = box.width > width && box.titleX !== undefined ? box.titleX : box.x + box.width / 2;
    this.centre(within(x, scene.width, width), within(y, scene.height, height));
  }
}
