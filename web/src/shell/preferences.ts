import { type Signal, signal } from "@preact/signals";
import { remembered } from "./remembered";
import { apiUrl } from "./url";

const kept = document.querySelector<HTMLMetaElement>("meta[name=preferences]")?.content;

/** A signal that the server keeps for the user, since a browser's storage is tied to a port that changes. */
export function preference<T>(key: string, initial: T): Signal<T> {
  if (kept === undefined) return remembered(key, initial);
  const stored = JSON.parse(kept)[key];
  const value = signal<T>(typeof stored === typeof initial && stored !== null ? stored : initial);
  let last = value.peek();
  let sending: Promise<unknown> = Promise.resolve();
  value.subscribe((now) => {
    if (now === last) return;
    const body = JSON.stringify({ key, value: now, was: last });
    last = now;
    const request = { method: "POST", body, headers: { "Content-Type": "application/json" }, keepalive: true };
    // One at a time, so that the last change wins. If it cannot be kept, it still holds for this visit.
    sending = sending.then(() => fetch(apiUrl("preferences"), request)).catch(() => {});
  });
  return value;
}
