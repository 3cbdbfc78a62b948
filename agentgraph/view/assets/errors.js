// An error with its traceback, its members and its causes.

const errorBlock = (text) => textBlock(text, "p.error");

/** The user's frames come first, beginning with the one nearest to the error. */
function failureBlock(error, isOpen = false) {
  const hasMore = error.frames || error.members || error.cause;
  const rest = () => tracebackParts(error);
  return h(
    "div.failure",
    errorBlock(error.text),
    hasMore && (isOpen ? rest() : disclosure("Traceback", rest)),
  );
}

function tracebackParts({ frames = [], members = [], cause }) {
  const own = frames.filter((frame) => !frame.is_library);
  const others = frames.filter((frame) => frame.is_library);
  const linked = (title, error) =>
    h("div.linked", h("span.facts", title), failureBlock(error, true));
  return [
    own.length > 0 && frameList(own),
    others.length > 0 &&
      disclosure(`${counted(others.length, "frame")} in libraries`, () => frameList(others)),
    paged([...members.entries()], ([i, member]) => linked(`${i + 1} of ${members.length}`, member)),
    cause && linked("Caused by", cause),
  ];
}

const frameList = (frames) =>
  h(
    "ol.frames",
    frames.map((frame) =>
      h(
        "li",
        h("b", frame.function),
        h("span.facts", `${frame.file}:${frame.line}`),
        frame.code && h("pre", frame.code),
      ),
    ),
  );
