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
