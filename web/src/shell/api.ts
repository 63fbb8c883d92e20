import { useLayoutEffect, useState } from "preact/hooks";
import { translated } from "./messages";
import { embeddedAnswer, isStandalone } from "./standalone";
import { t } from "./strings";
import { apiUrl, type Params } from "./url";

export { apiUrl, type Params };

export class ApiError extends Error {
  constructor(
    private readonly sent: string,
    readonly status: number,
  ) {
    super();
  }

  /** A component that shows it is drawn again when the language changes. */
  get message(): string {
    return translated(this.sent);
  }
}

/** Fails with the server's refusal, if there is one. */
export async function respond(url: string, options: RequestInit): Promise<Response> {
  const response = await fetch(url, options).catch((error: Error) => {
    throw error.name === "AbortError" ? error : new ApiError(t().unreachable, 0);
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new ApiError(body.error ?? `${response.status} ${response.statusText}`, response.status);
}

const request = async <T>(url: string, options: RequestInit): Promise<T> => (await respond(url, options)).json();

export function get<T>(path: string, params?: Params, signal?: AbortSignal): Promise<T> {
  if (!isStandalone) return request(apiUrl(path, params), { signal });
  return embeddedAnswer<T>(path, params).then((answer) => answer ?? Promise.reject(new ApiError(t().notInFile, 404)));
}

export function post<T>(path: string, body: unknown, params?: Params, options?: RequestInit): Promise<T> {
  const content =
    body instanceof Blob ? { body } : { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  return request(apiUrl(path, params), { method: "POST", ...content, ...options });
}

export interface Loaded<T> {
  /** While loading again, this is still the last answer. */
  data?: T;
  error?: Error;
  loading: boolean;
  retry(): void;
}

/** Loads when `deps` change, and drops the answers that come too late. */
export function useLoad<T>(load: (signal: AbortSignal) => Promise<T>, deps: unknown[]): Loaded<T> {
  const [state, setState] = useState<Omit<Loaded<T>, "retry">>({ loading: true });
  const [attempt, setAttempt] = useState(0);
  // A plain effect would wait for the next frame, and a first graph takes four requests in a row.
  useLayoutEffect(() => {
    const stop = new AbortController();
    setState((last) => (last.loading ? last : { data: last.data, loading: true }));
    load(stop.signal).then(
      (data) => stop.signal.aborted || setState({ data, loading: false }),
      (error) => stop.signal.aborted || setState({ error, loading: false }),
    );
    return () => stop.abort();
  }, [...deps, attempt]);
  return { ...state, retry: () => setAttempt((count) => count + 1) };
}
