import { language } from "./i18n";
import findings from "./zh/findings.json";
import phrases from "./zh/phrases.json";
import profiles from "./zh/profiles.json";
import refusals from "./zh/refusals.json";
import verdicts from "./zh/verdicts.json";

/* The server's sentences are in English, and so are those in stored reports and logs. So they are translated here, by
 * the templates that made them. In a template, `{}` is any text, `{n}` is a number, and `{phrase}` is text that is also
 * looked up in phrases.json, whose words are too short to look for in a user's names. The translation takes the fields
 * in order, or by their numbers from 0. Keep the templates of earlier releases, since their files still open. */

interface Template {
  /** Its longest stretch of plain text, which is quicker to look for than the pattern. */
  clue: string;
  pattern(): RegExp;
  /** What each group of the pattern is. The first and the last are the text around the template, if they are no fields. */
  kinds: string[];
  chinese: string;
  /** Of its plain text. */
  length: number;
}

interface Reading {
  chinese: string;
  /** How much of the English the templates account for. */
  explained: number;
}

const AROUND = "around";
const NUMBER = String.raw`(?<![\w.])(\d+(?:,\d{3})*(?:\.\d+)?%?)`;
const WITHIN_A_SENTENCE = String.raw`((?:(?!\. ).)*?)`;
const WIDE: Record<string, string> = { ".": "。", ",": "，", ":": "：", ";": "；" };

let catalogs: [sentences: Template[], phrases: Template[]] | undefined;

/** A sentence of the server's in the page's language. What is not known, such as a library's own words, stays. */
export function translated(text: string): string {
  if (language.value === "en") return text;
  if (Object.hasOwn(phrases, text)) return phrases[text as keyof typeof phrases];
  const { chinese, explained } = read(text, false, new Map());
  if (!explained) return text;
  return chinese
    .replace(/(?<=[\p{sc=Han}）”])[.,:;](?= |$)|\.$/gu, (mark) => WIDE[mark])
    .replace(/(?<=[。，：；、）]) +| +(?=[。，：；（“])|(?<=\p{sc=Han}) (?=\p{sc=Han})/gu, "");
}

/** Templates nest and follow each other. Of the ways to read the text, it takes that in which they explain the most. */
function read(text: string, withPhrases: boolean, known: Map<string, Reading>): Reading {
  const key = `${withPhrases} ${text}`;
  let best = known.get(key);
  if (best) return best;
  best = { chinese: text, explained: 0 };
  catalogs ??= [[verdicts, findings, profiles, refusals].flatMap(templatesOf), templatesOf(phrases)];
  for (const { clue, pattern, kinds, chinese, length } of withPhrases ? catalogs.flat() : catalogs[0]) {
    const groups = text.includes(clue) && pattern().exec(text)?.slice(1);
    if (!groups) continue;
    const parts = groups.map((part, at) =>
      read(part, kinds[at] === AROUND ? withPhrases : kinds[at] === "phrase", known),
    );
    // Less one, so that a whole sentence wins over its pieces.
    const explained = parts.reduce((sum, part) => sum + part.explained, length - 1);
    if (explained > best.explained) best = { chinese: filled(chinese, kinds, parts), explained };
  }
  known.set(key, best);
  return best;
}

function filled(chinese: string, kinds: string[], readings: Reading[]): string {
  const parts = readings.map((reading) => reading.chinese);
  const [before, after] = [kinds[0] === AROUND ? parts.shift() : "", kinds.at(-1) === AROUND ? parts.pop() : ""];
  let next = 0;
  const pieces = chinese
    .split(/\{(\d?)\}/)
    .map((piece, at) => (at % 2 ? parts[piece ? Number(piece) : next++] : piece));
  // Latin letters and digits stand apart from Chinese.
  const touches = (left: string, right: string) => /\p{sc=Han}[\w.]|\w\p{sc=Han}/u.test(left.slice(-1) + right[0]);
  return before + pieces.reduce((text, piece) => text + (piece && touches(text, piece) ? " " : "") + piece) + after;
}

const templatesOf = (table: Record<string, string>) => Object.entries(table).map((pair) => template(...pair));

function template(english: string, chinese: string): Template {
  // Plain text and fields take turns. A field at an end takes all that is there, as it cannot know where it ends.
  const pieces = english.split(/\{(n|phrase|)\}/);
  if (pieces[0] || pieces[1] === "n") pieces.unshift("", AROUND);
  if (pieces.at(-1) || pieces.at(-2) === "n") pieces.push(AROUND, "");
  const source = (piece: string, at: number) => {
    if (at % 2 === 0) return plainText(piece, pieces[at + 1] === AROUND || at === pieces.length - 3);
    if (piece === "n") return NUMBER;
    return at === 1 || at === pieces.length - 2 || pieces[at - 1].endsWith("(") ? "(.*?)" : WITHIN_A_SENTENCE;
  };
  const texts = pieces.filter((_, at) => at % 2 === 0);
  return {
    clue: texts.toSorted((a, b) => b.length - a.length)[0].slice(1),
    pattern: () => new RegExp(`^${pieces.map(source).join("")}$`, "s"),
    kinds: pieces.filter((_, at) => at % 2),
    chinese,
    length: texts.join("").length,
  };
}

/** It matches whole words. After a colon, a sentence begins with a small letter. */
function plainText(text: string, isLast: boolean): string {
  const pattern = text
    .replace(/[.*+?^${}()|[\]\\]/g, "\\$&")
    .replace(/^[A-Z]/, (letter) => `(?:${letter}|(?<=^|: )${letter.toLowerCase()})`);
  const end = !isLast ? "" : text.endsWith(".") ? "(?= |$)" : /\w$/.test(text) ? "(?![\\w/-]|\\.\\w)" : "";
  return (/^\w/.test(text) ? "(?<![\\w/.-])" : "") + pattern + end;
}
