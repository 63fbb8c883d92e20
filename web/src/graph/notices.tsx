import { signal } from "@preact/signals";
import { IconButton } from "../shell/Icon";
import { t as shell } from "../shell/strings";

const notice = signal<{ text: string; failed: boolean } | undefined>(undefined);
let timer = 0;

/** A failure stays until it is closed. */
export function announce(text: string, failed = false): void {
  notice.value = { text, failed };
  clearTimeout(timer);
  if (!failed) timer = setTimeout(dismiss, 5000);
}

export function complain(error: Error): void {
  announce(error.message, true);
}

export function dismiss(): void {
  notice.value = undefined;
}

export function Notice() {
  if (!notice.value) return null;
  const { text, failed } = notice.value;
  return (
    <div class={failed ? "notice failed" : "notice"} role={failed ? "alert" : "status"}>
      <span>{text}</span>
      <IconButton icon="close" label={shell().close} onClick={dismiss} />
    </div>
  );
}
