import { get, useLoad } from "../../shell/api";
import { Empty, Failure, Loading } from "../../shell/States";
import type { Row } from "../catalog";
import { Code, RunName, useParts } from "../parts";
import type { Details } from "../run/details";
import { Pipeline } from "../run/Pipeline";
import { lineFor } from "../run/remedies";
import { t } from "./strings";

const MOST_NAMES = 4;

/** Each different pipeline once, with the runs that have it. */
export function Pipelines({ rows }: { rows: Row[] }) {
  const digests = [...new Set(rows.flatMap((row) => row.pipeline ?? []))];
  const [part, more] = useParts(digests, 4);
  const users = (digest: string) => rows.filter((row) => row.pipeline === digest);
  const { data, error, retry } = useLoad(
    async (signal) => {
      const runs = await Promise.all(
        part.map((digest) => get<Details>("runs/run", { run: users(digest)[0].id }, signal)),
      );
      return part.map((digest, at) => ({ digest, stages: runs[at].pipeline }));
    },
    [part.join()],
  );
  if (!digests.length) {
    const line = lineFor("pipeline", rows[0]?.tool ?? "layerglass");
    return <Empty title={t().noPipelines}>{line && <Code text={line} />}</Empty>;
  }
  if (!data) return error ? <Failure error={error} retry={retry} /> : <Loading />;
  const without = rows.filter((row) => !row.pipeline).length;
  return (
    <>
      <p class="run-hint">
        {digests.length > 1 ? t().pipelinesHint : t().samePipeline} {without > 0 && t().withoutPipeline(without)}
      </p>
      <div class="run-pipelines">
        {data.map(({ digest, stages }) => (
          <div key={digest} class="run-card">
            <p class="run-chips">
              {users(digest)
                .slice(0, MOST_NAMES)
                .map(({ name }) => (
                  <RunName key={name} name={name} />
                ))}
              {users(digest).length > MOST_NAMES && (
                <span class="muted">{t().andMore(users(digest).length - MOST_NAMES)}</span>
              )}
            </p>
            <Pipeline stages={stages} beside={data.map((other) => other.stages)} />
          </div>
        ))}
      </div>
      {more}
    </>
  );
}
