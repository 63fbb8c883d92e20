const NUMBER = /((?<![\w./])-?\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?%?(?![\w/]))/;

/** A sentence of a report. Its numbers do not break across lines. */
export function Prose({ text = "" }: { text?: string }) {
  return (
    <>
      {text.split(NUMBER).map((piece, at) =>
        at % 2 ? (
          <span key={at} class="number">
            {piece}
          </span>
        ) : (
          piece
        ),
      )}
    </>
  );
}

/** A name or a shape. It breaks between its parts, and not inside a word or a size. */
export function Name({ text }: { text: string }) {
  return <>{text.split(/(?<=[^/._][/._×])(?=\D)|(?<=×)/).map((part, at) => (at ? [<wbr key={at} />, part] : part))}</>;
}
