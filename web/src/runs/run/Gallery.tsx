import type { ComponentChildren } from "preact";
import { TEXT, useAddressed } from "../address";
import { SearchField, Segments, useParts } from "../parts";
import type { RunProps } from "./details";
import { NotLogged } from "./Missing";
import { t } from "./strings";

interface Props extends RunProps {
  kind: "histogram" | "image" | "text" | "tensor";
  tools?: ComponentChildren;
  card(tag: string): ComponentChildren;
}

const MOST_FAMILIES = 6;
const familyOf = (tag: string) => tag.slice(0, tag.indexOf("/") + 1);

/** A card for each tag of one kind. */
export function Gallery({ name, details, kind, tools, card }: Props) {
  const [wanted, setWanted] = useAddressed("tag", TEXT);
  const [family, setFamily] = useAddressed("family", TEXT);
  const all = details.logged[kind];
  const families = [...new Set(all.map(familyOf))].filter(Boolean);
  const tags = all.filter((tag) => tag.startsWith(family) && tag.toLowerCase().includes(wanted.trim().toLowerCase()));
  const options = Object.fromEntries([["", t().all], ...families.map((each) => [each, each.slice(0, -1)])]);
  const [part, more] = useParts(tags, 36);
  if (!all.length) return <NotLogged name={name} topic={kind} />;
  return (
    <>
      <div class="runs-toolbar pinned">
        <SearchField label={t().findTag} value={wanted} onChange={setWanted} />
        {families.length > 1 && families.length <= MOST_FAMILIES && all.length > families.length && (
          <Segments label={t().family} options={options} value={family} onChange={setFamily} />
        )}
        <span class="spacer" />
        {tools}
      </div>
      <div class={`chart-grid ${kind}-cards`}>{part.map(card)}</div>
      {!tags.length && <p class="run-hint">{t().noTag}</p>}
      {more}
    </>
  );
}
