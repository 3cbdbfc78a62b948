// Cards for what a step did through its context: model calls, tool calls, effects and questions.

const UNFINISHED = { started: "not finished", due: "to run again", failed: "raised" };

function card(kind, title, facts, ...body) {
  const head = h("header", h("span.kind", kind), h("b", title), h("span.facts", facts));
  return h("article.card", { "data-kind": kind.toLowerCase() }, head, body);
}

const field = (name, ...content) => h("div.field", h("span.name", name), h("div", content));
const errorBlock = (text) => textBlock(text, "p.error");

/** JSON on one line if that is short, and indented if not. */
function valueBlock(value) {
  const line = pretty(value).replace(/\n */g, " ");
  return line.length <= 60 ? h("pre", line) : jsonBlock(value);
}

/** `told` are the errors that the step shows already. */
function effectCard(run, effect, told = []) {
  const { kind, usage, status } = effect;
  const facts = [
    usage &&
      h(
        "span",
        `${counted(usage.input_tokens, "token")} in, ${usage.output_tokens.toLocaleString("en")} out`,
      ),
    effect.tries > 1 && h("span", `${effect.tries} tries`),
    status === "done"
      ? h("span", effect.time)
      : badge(UNFINISHED[status], status === "failed" ? "failed" : "paused"),
  ];
  const errors = paged(
    effect.errors.filter((error) => !told.includes(error)),
    errorBlock,
  );
  if (kind === "model") return card("Model", effect.key, facts, errors, modelCall(run, effect));
  const given = argumentsOf(run, effect);
  if (kind === "tool") {
    const { result } = effect;
    const text =
      status === "done" &&
      field("Result", textBlock(result?.text ?? String(result), "pre"), images(result?.images));
    return card(
      "Tool",
      effect.name,
      facts,
      field("Arguments", valueBlock(given.arguments)),
      errors,
      text,
    );
  }
  const title = effect.key === effect.name ? effect.key : `${effect.key} (${effect.name})`;
  const result = status === "done" && field("Result", valueBlock(effect.result));
  return card("Effect", title, facts, field("Arguments", valueBlock(given)), errors, result);
}

function modelCall(run, effect) {
  const { message, finish } = effect.result ?? {};
  return [
    message ? messageParts(message) : effect.status === "done" && valueBlock(effect.result),
    finish && !["stop", "tool_calls"].includes(finish) && badge(`cut short: ${finish}`, "paused"),
    disclosure("Request", () => requestParts(argumentsOf(run, effect).request)),
  ];
}

function requestParts({ messages, tools = [], tool_choice, response_format }) {
  return [
    paged(messages, messageBlock),
    field("Tool choice", h("code", tool_choice)),
    response_format !== "text" && field("Format", valueBlock(response_format)),
    tools.length > 0 &&
      disclosure(`Tools: ${tools.map((tool) => tool.name).join(", ")}`, () => jsonBlock(tools)),
  ];
}

const isMessage = (value) =>
  typeof value?.role === "string" &&
  typeof value.text === "string" &&
  Array.isArray(value.tool_calls);
const messageBlock = (message) => field(message.role, messageParts(message));

function messageParts({ reasoning, text, is_error, tool_calls = [], images: pictures }) {
  return [
    reasoning && disclosure("Reasoning", () => textBlock(reasoning)),
    text && (is_error ? errorBlock(text) : textBlock(text)),
    images(pictures),
    tool_calls.map((call) => textBlock(`${call.name}(${call.arguments})`, "pre.call")),
  ];
}

/** Embedded images are shown. Any other is only named, since the page loads nothing. */
function images(list = []) {
  return list.map(({ url }) =>
    url.startsWith("data:image/") ? h("img", { src: url, alt: "An image" }) : h("pre", url),
  );
}

const isApproval = ({ about }) =>
  typeof about?.tool === "string" && "arguments" in about && "call_id" in about;

/** A timer, or an event from outside. */
function waitCard({ key, event, deadline, expired, ...question }) {
  const hasCome = "answer" in question;
  let mark = hasCome ? badge("received", "done") : badge("waiting");
  if (expired) mark = event ? badge("timed out", "failed") : badge("over", "done");
  return card(
    event ? "Event" : "Timer",
    event ?? key,
    [mark],
    deadline && field(event ? "Deadline" : "Until", localTime(deadline)),
    hasCome && field("Value", valueBlock(question.answer)),
  );
}

function questionCard(question) {
  if (["clock", "event"].includes(question.waits_for)) return waitCard(question);
  const { about, answer } = question;
  const isCall = isApproval(question);
  const isAnswered = "answer" in question;
  const verdict = isCall && isAnswered && (answer?.approved ?? answer);
  let mark = isAnswered ? badge("answered", "done") : badge("open", "paused");
  if (question.expired) mark = badge("timed out", "failed");
  if (isCall && isAnswered) {
    mark = verdict
      ? badge(answer.permanent ? "approved always" : "approved", "done")
      : badge("denied", "failed");
  }
  return card(
    isCall ? "Approval" : "Question",
    isCall && about.tool,
    [question.by && h("span", `by ${question.by}`), mark],
    textBlock(question.prompt),
    question.deadline && field("Deadline", localTime(question.deadline)),
    about !== null &&
      field(isCall ? "Arguments" : "About", jsonBlock(isCall ? about.arguments : about)),
    isCall
      ? answer?.reason && field("Reason", textBlock(answer.reason))
      : isAnswered && field("Answer", valueBlock(answer)),
  );
}
