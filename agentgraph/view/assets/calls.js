// Cards for what a step did through its context: model calls, tool calls, effects and questions.

/** `told` are the texts of the errors that the step shows already. */
function effectCard(run, effect, told = []) {
  const { kind, result } = effect;
  const facts = effectFacts(effect);
  const errors = paged(
    (effect.errors ?? []).filter(({ text }) => !told.includes(text)),
    (error) => failureBlock(error),
  );
  if (effect.ruling) return card("Rule", effect.key, [], textBlock(effect.ruling));
  if (kind === "model") {
    const title = effect.key !== "model" && effect.key;
    return card("Model", title, facts, errors, modelCall(run, effect));
  }
  const given = argumentsOf(run, effect);
  if (kind === "tool") {
    const text =
      "result" in effect &&
      field("Result", textBlock(result?.text ?? String(result), "pre"), attachments(result));
    const shown = field("Arguments", valueBlock(given.arguments));
    return card("Tool", effect.name, facts, shown, errors, text);
  }
  const title = effect.key === effect.name ? effect.key : `${effect.key} (${effect.name})`;
  const outcome = "result" in effect && field("Result", valueBlock(result));
  return card("Effect", title, facts, field("Arguments", valueBlock(given)), errors, outcome);
}

const effectFacts = ({ model, spent, tries, unusable, lost, time, status }) => [
  model && h("code", model),
  spent && h("span", spent),
  tries && h("span", tries),
  unusable && badge("rejected"),
  lost && h("span", "lost the race"),
  time ? h("span", time) : badge(status),
];

/** A call that did not run, with what the model was told. */
const refusalCard = (call) =>
  card(
    "Tool",
    call.name,
    badge(call.status),
    field("Arguments", textBlock(call.arguments, "pre")),
    errorBlock(call.reason),
  );

function modelCall(run, effect) {
  const { message, finish } = effect.result ?? {};
  const isWhole = !finish || ["stop", "tool_calls"].includes(finish);
  return [
    isMessage(message)
      ? messageParts(message)
      : "result" in effect && valueBlock(effect.result),
    !isWhole && h("p", badge(`cut short: ${finish}`, "paused")),
    disclosure("Request", () => requestParts(argumentsOf(run, effect).request)),
  ];
}

function requestParts({ messages, tools = [], tool_choice, response_format = "text" }) {
  return [
    paged(messages, messageBlock),
    field("Tool choice", h("code", tool_choice)),
    response_format !== "text" && field("Format", valueBlock(response_format)),
    tools?.length > 0 &&
      disclosure(`Tools: ${tools.map((tool) => tool.name).join(", ")}`, () => jsonBlock(tools)),
  ];
}

/** A timer, or an event from outside. */
function waitCard({ key, event, deadline, status, ...question }) {
  const hasCome = "answer" in question;
  return card(
    event ? "Event" : "Timer",
    event ?? key,
    [badge(status)],
    deadline && field(event ? "Deadline" : "Until", localTime(deadline)),
    hasCome && field("Value", valueBlock(question.answer)),
  );
}

function questionCard(question) {
  if (["clock", "event"].includes(question.waits_for)) return waitCard(question);
  const { about, answer, approval: isCall } = question;
  return card(
    isCall ? "Approval" : "Question",
    isCall && about.tool,
    [question.by && h("span", `by ${question.by}`), badge(question.status)],
    textBlock(question.prompt),
    question.deadline && field("Deadline", localTime(question.deadline)),
    about !== null &&
      field(isCall ? "Arguments" : "About", jsonBlock(isCall ? about.arguments : about)),
    isCall && answer?.arguments && field("Changed to", jsonBlock(answer.arguments)),
    isCall
      ? answer?.reason && field("Reason", textBlock(answer.reason))
      : "answer" in question && field("Answer", valueBlock(answer)),
  );
}

/** For a fork that ran an edited prompt: the original's reply beside its own. */
function bothReplies(run) {
  if (!run.parent || !run.graph.endsWith(" (edited prompt)")) return null;
  const { original_reply: original } = stateBefore(run.tracks[0], 0);
  const [effect] = modelCalls(run.tracks[0].steps[0]);
  const reply = effect?.result?.message;
  const side = (title, facts, message, otherwise) =>
    card(
      "Reply",
      title,
      null,
      isMessage(message) ? messageParts(message) : otherwise,
      facts && h("p.facts.foot", facts),
    );
  const pending = run.error ? errorBlock(run.error.text) : h("p.facts", "Waiting for the model…");
  return h(
    "div.replies",
    side("Original", null, original, h("p.facts", "It got no reply.")),
    side("Edited", effect && effectFacts(effect), reply, pending),
  );
}
