import { computed, signal } from "@preact/signals";
import { get, post } from "../shell/api";
import { goTo, route } from "../shell/route";
import type { Upload } from "./dropped";
import { announce, complain, dismiss } from "./notices";
import { t } from "./strings";
import type { Listing } from "./types";
import type { View } from "./view";

export const listing = signal<Listing | undefined>(undefined);
/** Why a file could not be opened, by its key. */
export const failures = signal<Record<string, string>>({});
export const currentView = signal<View | undefined>(undefined);
/** Its key, until it is known whether it opens. */
export const justUploaded = signal<string | undefined>(undefined);
export const showsSafety = signal(false);

export const usableFiles = computed(() => listing.value?.files.filter((file) => !file.barred) ?? []);

/** The file that the URL names, or else the first that is not known to be broken. */
export const currentKey = computed(() => {
  const files = usableFiles.value;
  return route.value.file ?? (files.find((file) => !(file.key in failures.value)) ?? files[0])?.key;
});

export async function loadListing(): Promise<void> {
  listing.value = await get<Listing>("files/list");
}

export function openFile(key: string): void {
  goTo({ page: route.peek().page, file: key });
}

export async function answerSafety(trusted: boolean): Promise<void> {
  showsSafety.value = false;
  listing.value = await post<Listing>("files/trust", { trusted });
}

/** Files that come together stay together, as a model and its weights must. */
export async function upload(given: Promise<Upload[]> | Upload[]): Promise<void> {
  const batch = Date.now().toString(36) + Math.random().toString(36).slice(2, 8);
  try {
    const files = await given;
    if (!files.length) throw new Error(t().nothingDropped);
    for (const { file, folder } of files) {
      announce(t().uploading(file.name));
      await post("files/upload", file, { batch, folder, name: file.name });
    }
    await loadListing();
    dismiss();
    const added = listing.value?.files.find((file) => file.key.startsWith(`upload:${batch}/`));
    justUploaded.value = added?.key;
    if (added) openFile(added.key);
  } catch (error) {
    complain(error as Error);
  }
}

export function chooseFiles(onChosen: (files: File[]) => void, options: { multiple?: boolean } = {}): void {
  const input = Object.assign(document.createElement("input"), { type: "file", ...options });
  input.addEventListener("change", () => onChosen([...(input.files ?? [])]));
  input.click();
}

export const chooseModel = () => chooseFiles((files) => upload(files.map((file) => ({ file }))), { multiple: true });
