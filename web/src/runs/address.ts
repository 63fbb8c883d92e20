import { computed } from "@preact/signals";
import { useMemo } from "preact/hooks";
import { navigate, route } from "../shell/route";

/** How a value is written in the address. `read` gives the usual value for a text that is absent or makes no sense. */
export interface Spelling<T> {
  read(text?: string): T;
  write(value: T): string | undefined;
}

export interface State<T> {
  value: T;
}

/** State that lives in the address, so that it survives a reload, Back and a shared link. It is used as a signal is. */
export function addressed<T>(key: string, { read, write }: Spelling<T>): State<T> {
  const written = computed(() => route.value[key]);
  const value = computed(() => read(written.value));
  return {
    get value() {
      return value.value;
    },
    set value(next) {
      const text = write(next);
      navigate({ [key]: text === write(read()) ? undefined : text }, { replace: true });
    },
  };
}

/** The same, used as `useState` is. */
export function useAddressed<T>(key: string, spelling: Spelling<T>): [T, (value: T) => void] {
  const state = useMemo(() => addressed(key, spelling), [key]);
  return [state.value, (value) => (state.value = value)];
}

export const TEXT: Spelling<string> = { read: (text = "") => text, write: (text) => text };
export const NAME: Spelling<string | undefined> = { read: (text) => text, write: (text) => text };
export const FLAG: Spelling<boolean> = { read: (text) => text === "1", write: (isSet) => String(+isSet) };

export const NAMES: Spelling<string[]> = {
  read: (text) => (text ? text.split(",").map((name) => name.replace(/%25|%2C/g, decodeURIComponent)) : []),
  write: (names) => names.map((name) => name.replace(/[%,]/g, encodeURIComponent)).join(","),
};

export const WHOLE: Spelling<number | undefined> = {
  read: (text = "") => (/^\d{1,15}$/.test(text) ? Number(text) : undefined),
  write: (whole) => whole?.toString(),
};

export const SPAN: Spelling<[number, number] | undefined> = {
  read(text = "") {
    const [low, high] = text.split(",").map(Number);
    return Number.isFinite(high - low) && low < high ? [low, high] : undefined;
  },
  write: (span) => span?.join(),
};

/** The first is the usual one. */
export function oneOf<const Name extends string>(...names: Name[]): Spelling<Name> {
  return { read: (text) => names.find((name) => name === text) ?? names[0], write: (name) => name };
}
