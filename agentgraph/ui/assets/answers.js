// The controls for each kind of question. `answer(control, toJson)` sends what they make.

const buttons = (...content) => h("div.answers", content);

const isDecision = (option) =>
  Object.keys(option.properties ?? {})
    .sort()
    .join() === "approved,permanent,reason";

function answerControls(question, answer) {
  const options = optionsOf(question.schema);
  const give = (value) => () => answer(null, () => JSON.stringify(value));
  if (question.doubt) return doubtControls(question, options, answer, give);
  if (question.waits_for === "breakpoint") return breakpointControls(answer);
  if (options.some(isDecision)) return approvalControls(question, answer);
  const tones = new Map([
    [true, "primary"],
    [false, "danger"],
  ]);
  const choices = options.flatMap((option) => choicesOf(option) ?? []);
  const open = options.filter((option) => !choicesOf(option));
  const [label, verb] = question.event ? ["Value", "Send"] : ["Answer", "Answer"];
  const control =
    open.length > 0 && Form.control({ anyOf: open }, label, { root: question.schema });
  return [
    control?.element,
    buttons(
      control && button(verb, () => answer(control), "primary"),
      choices.map((value) => button(choiceText(value), give(value), tones.get(value))),
    ),
  ];
}

function approvalControls({ about, arguments_schema: schema }, answer) {
  const reason = h("input", { placeholder: "Reason (optional)", "aria-label": "Reason" });
  let editor = null;
  const decide = (approved, permanent = false) =>
    answer(approved && edit?.open ? editor : null, (edited) => {
      const decision = JSON.stringify({ approved, permanent, reason: reason.value });
      const isChanged = edited && pretty(parseJson(edited)) !== pretty(about.arguments);
      return isChanged ? `${decision.slice(0, -1)},"arguments":${edited}}` : decision;
    });
  const approve = button("Approve", () => decide(true), "primary");
  const build = () =>
    (editor = Form.control(schema, "Arguments", { value: about.arguments })).element;
  const edit = schema && disclosure("Change the arguments", build);
  edit?.addEventListener("toggle", () =>
    fill(approve, edit.open ? "Approve as changed" : "Approve"),
  );
  return [
    edit,
    buttons(
      approve,
      about?.requires_approval === "once" && button("Approve always", () => decide(true, true)),
      button("Deny", () => decide(false), "danger"),
      reason,
    ),
  ];
}

function doubtControls(question, options, answer, give) {
  const { accept, retry, advice } = question.doubt;
  const { result } = options.find((option) => option.properties).properties;
  const control = Form.control(result, "Result", {
    root: question.schema,
    value: "new_keys" in question.about ? undefined : question.about.result,
  });
  return [
    control.element,
    buttons(
      button(accept, () => answer(control, (json) => `{"result":${json}}`)),
      button(retry, give("retry")),
      button("Give up", give("fail"), "danger"),
    ),
    advice && h("p.facts.advice", advice),
  ];
}

const changesControl = () =>
  Form.control({}, "Changes to the state", {
    isRequired: false,
    example: '{"field": "new value"}',
  });

function breakpointControls(answer) {
  const changes = changesControl();
  const goOn = () => answer(changes, (json) => json ?? "true");
  return [changes.element, buttons(button("Go on", goOn, "primary"))];
}

/** What was asked, in a person's words. */
function promptOf(question) {
  if (question.doubt) return question.doubt.asked;
  if (question.event) return `The run waits for the event ${question.event}.`;
  return question.waits_for === "breakpoint" ? `Go on to ${question.node}?` : question.prompt;
}

/** What an answer was, in a word or two. */
function answerWords(question, answer) {
  if (question.event) return "Sent";
  if (question.doubt) return { retry: "To be run", fail: "Given up" }[answer] ?? "Result given";
  if (!optionsOf(question.schema).some(isDecision)) {
    return typeof answer === "boolean" ? `Answered ${answer ? "yes" : "no"}` : "Answered";
  }
  return !(answer.approved ?? answer)
    ? "Denied"
    : answer.arguments
      ? "Approved as changed"
      : "Approved";
}
