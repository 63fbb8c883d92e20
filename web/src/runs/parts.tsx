import type { ComponentChildren } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { Icon, type IconName } from "../shell/Icon";
import { translated } from "../shell/messages";
import type { Row, Status } from "./catalog";
import { runColor } from "./colors";
import { number } from "./format";
import { runLink } from "./links";
import { t } from "./strings";

export function Card(props: { title: string; hint?: string; tools?: ComponentChildren; children?: ComponentChildren }) {
  return (
    <section class="run-card" aria-label={props.title}>
      <header>
        <h3 title={props.title}>{props.title}</h3>
        <span class="spacer" />
        {props.tools}
      </header>
      {props.hint && <p class="run-hint">{props.hint}</p>}
      {props.children}
    </section>
  );
}

interface MenuProps {
  icon: IconName;
  label: string;
  /** The label is written beside the icon. */
  worded?: boolean;
  /** A click inside ends it. */
  closes?: boolean;
  children: ComponentChildren;
}

export function Menu({ icon, label, worded, closes, children }: MenuProps) {
  const whole = useRef<HTMLSpanElement>(null);
  const [open, setOpen] = useState(false);
  useEffect(() => {
    if (!open) return;
    const stop = new AbortController();
    const click = (event: Event) => {
      const path = event.composedPath();
      const isChoice = closes && path.includes(whole.current?.lastChild as Node);
      if (isChoice || !path.includes(whole.current as Node)) setOpen(false);
    };
    addEventListener("click", click, stop);
    addEventListener("keydown", (event) => event.key === "Escape" && setOpen(false), stop);
    return () => stop.abort();
  }, [open]);
  return (
    <span ref={whole} class="runs-menu">
      <button
        type="button"
        class={worded ? "button" : "icon-button"}
        title={label}
        aria-label={label}
        aria-expanded={open}
        onClick={() => setOpen(!open)}
      >
        <Icon name={icon} />
        {worded && label}
      </button>
      {open && <div>{children}</div>}
    </span>
  );
}

interface SegmentsProps<Key> {
  label: string;
  options: Partial<Record<NoInfer<Key> & string, ComponentChildren>>;
  value: Key;
  onChange(key: NoInfer<Key>): void;
}

export function Segments<Key extends string>({ label, options, value, onChange }: SegmentsProps<Key>) {
  return (
    <fieldset class="runs-segments" aria-label={label}>
      {(Object.keys(options) as Key[]).map((key) => (
        <button key={key} type="button" aria-pressed={key === value} onClick={() => onChange(key)}>
          {options[key]}
        </button>
      ))}
    </fieldset>
  );
}

export function SearchField(props: { label: string; hint?: string; value: string; onChange(text: string): void }) {
  return (
    <label class="runs-search field">
      <Icon name="search" />
      <input
        type="search"
        aria-label={props.label}
        placeholder={props.hint ?? props.label}
        value={props.value}
        spellcheck={false}
        onInput={(event) => props.onChange(event.currentTarget.value)}
      />
    </label>
  );
}

/** Over the steps that there are, by position, as they may repeat. With none it follows the last as the run goes on. */
export function StepSlider({
  steps,
  position,
  onChange,
}: {
  steps: number[];
  position?: number;
  onChange(position?: number): void;
}) {
  const last = steps.length - 1;
  const at = Math.min(position ?? last, last);
  const move = (to: number) => onChange(to === last ? undefined : to);
  return (
    <label class="runs-slider grows">
      {t().step}
      <input
        type="range"
        aria-label={t().step}
        min={0}
        max={last}
        value={at}
        disabled={last < 1}
        onInput={(event) => move(event.currentTarget.valueAsNumber)}
      />
      <output>{number(steps[at])}</output>
    </label>
  );
}

export function RunName({ name }: { name: string }) {
  return (
    <a class="run-name" href={runLink(name)} title={name}>
      <i class="run-dot" style={{ background: runColor(name) }} />
      <span>{name}</span>
    </a>
  );
}

const STATUS_TONES: Partial<Record<Status, string>> = { running: "good", failed: "danger", killed: "warning" };

export function StatusMark({ status }: { status: Status }) {
  const look = STATUS_TONES[status] ? `chip ${STATUS_TONES[status]}` : "";
  return (
    <span class={`run-status ${status} ${look}`} title={status === "unknown" ? t().unknownStatus : undefined}>
      {t().statuses[status]}
    </span>
  );
}

const GRAVE = ["nonfinite", "divergence", "exploding_gradients"];

export const toneOf = (kind: string) => (GRAVE.includes(kind) ? "danger" : "warning");
export const titleOf = (finding: Row["findings"][number]) => translated(finding.title);

export function Notice({ tone = "warning", children }: { tone?: "warning" | "danger"; children: ComponentChildren }) {
  return (
    <p class={`runs-notice ${tone}`} role="alert">
      <Icon name="warning" />
      <span>{children}</span>
    </p>
  );
}

export function Code({ text }: { text: string }) {
  const [copied, setCopied] = useState(false);
  return (
    <div class="run-code">
      <code>{text}</code>
      {navigator.clipboard && (
        <button
          type="button"
          class="icon-button wide"
          onClick={() => navigator.clipboard.writeText(text).then(() => setCopied(true))}
          onBlur={() => setCopied(false)}
        >
          {copied ? t().copied : t().copy}
        </button>
      )}
    </div>
  );
}

export function Bar({ share, color }: { share: number; color?: string }) {
  return (
    <span class="run-bar">
      <i style={{ width: `${100 * Math.min(Math.max(share || 0, 0), 1)}%`, background: color }} />
    </span>
  );
}

/** Long lists come in parts, so that the first is on screen at once. */
export function useParts<T>(items: T[], size: number): [T[], ComponentChildren] {
  const [count, setCount] = useState(size);
  const more = items.length > count && (
    <button type="button" class="button runs-more" onClick={() => setCount(count + 4 * size)}>
      {t().showMore(items.length - count)}
    </button>
  );
  return [items.slice(0, count), more];
}
