import { signal } from "@preact/signals";

export type Route = Record<string, string | undefined>;

const fromUrl = (): Route => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** What is on screen. It lives in the URL's hash, so that links and the back button work. */
export const route = signal<Route>(fromUrl());

/** Browsers refuse to rewrite the address about 100 times in ten seconds, which a drag or a wheel soon reaches. */
const [MOST_REWRITES, PERIOD_MS, REST_MS] = [60, 10_000, 250];
let rewrites: number[] = [];
let overdue: number | undefined;

addEventListener("hashchange", () => {
  clearTimeout(overdue);
  route.value = fromUrl();
});

export function linkTo(state: Route): string {
  const given = Object.entries(state).filter((entry): entry is [string, string] => entry[1] !== undefined);
  return `#${new URLSearchParams(given)}`;
}

export function goTo(state: Route, { replace = false } = {}): void {
  const link = linkTo(state);
  if (link === linkTo(route.peek())) return;
  // A page inlined in a notebook has no address of its own.
  if (location.protocol !== "about:") write(link, replace);
  route.value = Object.fromEntries(new URLSearchParams(link.slice(1)));
}

function write(link: string, replace: boolean): void {
  clearTimeout(overdue);
  rewrites = [...rewrites.filter((time) => time > performance.now() - PERIOD_MS), performance.now()];
  if (!replace) history.pushState(null, "", link);
  else if (rewrites.length <= MOST_REWRITES) history.replaceState(null, "", link);
  else overdue = setTimeout(() => history.replaceState(null, "", link), REST_MS);
}

export function navigate(changes: Route, options: { replace?: boolean } = {}): void {
  goTo({ ...route.peek(), ...changes }, options);
}
