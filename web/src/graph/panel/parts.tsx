import type { ComponentChildren } from "preact";
import { Name, Prose } from "../Prose";

const MOST_WORDS = 12;

export function Section({ title, children, closed }: { title: string; children: ComponentChildren; closed?: boolean }) {
  return (
    <details class="section" open={!closed}>
      <summary>{title}</summary>
      {children}
    </details>
  );
}

function Words({ text }: { text: string }) {
  return /^[^\s\d-]\S*$/.test(text) ? <Name text={text} /> : <Prose text={text} />;
}

export function Facts({ rows }: { rows: (readonly [string, ComponentChildren])[] }) {
  return (
    <dl class="facts">
      {rows.map(([name, value]) => (
        <div key={name} class={typeof value === "string" && value.split(" ").length > MOST_WORDS ? "prose" : undefined}>
          <dt>{name}</dt>
          <dd>{typeof value === "string" ? <Words text={value} /> : value}</dd>
        </div>
      ))}
    </dl>
  );
}

export function Sentences({ title, lines }: { title: string; lines?: string[] }) {
  if (!lines?.length) return null;
  return (
    <Section title={title}>
      <ul class="sentences">
        {lines.map((line) => (
          <li key={line}>
            <Prose text={line} />
          </li>
        ))}
      </ul>
    </Section>
  );
}
