import { useState } from "preact/hooks";
import { Empty } from "../../shell/States";
import { folded } from "../attempts";
import { rows } from "../catalog";
import { label } from "../columns";
import { Menu, SearchField, Segments } from "../parts";
import { columnChoices, differing, listedMetrics, listedSettings, metrics, settings } from "./listed";
import { FACETS, facet, query, search } from "./query";
import { t } from "./strings";

export function Filters() {
  const options = (Object.keys(FACETS) as (keyof typeof FACETS)[]).flatMap((name) => {
    const count = folded(rows.value.filter(FACETS[name])).length;
    const face = (
      <>
        {t().facets[name]} <small>{count}</small>
      </>
    );
    return count || name === facet.value ? [[name, face]] : [];
  });
  return (
    <>
      <SearchField
        label={t().search}
        hint={t().searchHint}
        value={search.value}
        onChange={(text) => (search.value = text)}
      />
      {options.length > 1 && (
        <Segments
          label={t().show}
          options={Object.fromEntries(options)}
          value={facet.value}
          onChange={(name) => (facet.value = name)}
        />
      )}
    </>
  );
}

export function NoMatch() {
  const { unknown } = query.value;
  const clear = () => {
    search.value = "";
    facet.value = "all";
  };
  return (
    <Empty title={t().noMatch} hint={unknown && t().unknownKey(unknown)}>
      <button type="button" class="button" onClick={clear}>
        {t().clear}
      </button>
    </Empty>
  );
}

export function ColumnMenu({ listed = [...listedMetrics.value, ...listedSettings.value] }: { listed?: string[] }) {
  return (
    <Menu icon="columns" label={t().columns} worded>
      <ColumnChoices listed={listed} />
    </Menu>
  );
}

function ColumnChoices({ listed }: { listed: string[] }) {
  const [wanted, setWanted] = useState("");
  const same = settings.value.filter((column) => !differing.value.includes(column));
  const groups = { metrics: metrics.value, differing: differing.value, same };
  const toggle = (column: string) => {
    columnChoices.value = { ...columnChoices.value, [column]: !listed.includes(column) };
  };
  return (
    <>
      <SearchField label={t().findColumn} value={wanted} onChange={setWanted} />
      {(["metrics", "differing", "same"] as const).map((group) => {
        const columns = groups[group].filter((column) => label(column).toLowerCase().includes(wanted.toLowerCase()));
        return [
          columns.length > 0 && <h4 key={group}>{t().groups[group]}</h4>,
          ...columns.map((column) => (
            <label key={column}>
              <input type="checkbox" checked={listed.includes(column)} onChange={() => toggle(column)} />
              {label(column)}
            </label>
          )),
        ];
      })}
      <button type="button" onClick={() => (columnChoices.value = {})}>
        {t().usualColumns}
      </button>
    </>
  );
}
