import { t } from "./strings";

export interface Upload {
  file: File;
  /** Its place in a folder that was dropped. */
  folder?: string;
}

const MOST_FILES = 2000;

/** Call it during the event, since the browser empties `transfer` afterwards. */
export async function filesIn(transfer: DataTransfer): Promise<Upload[]> {
  const items = [...transfer.items].filter((item) => item.kind === "file");
  const tops = items.map((item) => ({ entry: item.webkitGetAsEntry(), file: item.getAsFile() }));
  const found: Upload[] = [];
  for (const { entry, file } of tops) {
    if (entry?.isDirectory) await addFolder(entry as FileSystemDirectoryEntry, found);
    else if (file) found.push({ file });
  }
  return found;
}

async function addFolder(folder: FileSystemDirectoryEntry, found: Upload[]): Promise<void> {
  const reader = folder.createReader();
  const more = () => new Promise<FileSystemEntry[]>((done, fail) => reader.readEntries(done, fail));
  for (let entries = await more(); entries.length; entries = await more()) {
    for (const entry of entries.filter(({ name }) => !name.startsWith("."))) {
      if (entry.isDirectory) await addFolder(entry as FileSystemDirectoryEntry, found);
      else {
        const file = await new Promise<File>((done, fail) => (entry as FileSystemFileEntry).file(done, fail));
        if (found.push({ file, folder: folder.fullPath }) > MOST_FILES) throw new Error(t().tooManyDropped(MOST_FILES));
      }
    }
  }
}
