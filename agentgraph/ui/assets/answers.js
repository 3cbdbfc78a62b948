// The controls for each kind of question. `answer(control, toJson)` sends what they make.

const buttons = (...content) => h("div.answers", content);

const isDecision = (option) =>
  Object.keys(option.properties ?? {})
    .sort()
    .join() === "approved,permanent,reason";

function answerControls(form, question, answer) {
  const options = optionsOf(question.schema);
  const give = (value) => () => answer(null, () => JSON.stringify(value));
  if (question.doubt) return doubtControls(form, question, options, answer, give);
  if (question.waits_for === "breakpoint") return breakpointControls(form, answer);
  if (options.some(isDecision)) return approvalControls(form, question, answer);
  const tones = new Map([
    [true, "primary"],
    [false, "danger"],
  ]);
  const choices = options.flatMap((option) => choicesOf(option) ?? []);
  const open = options.filter((option) => !choicesOf(option));
  const [label, verb] = question.event ? ["Value", "Send"] : ["Answer", "Answer"];
  const control =
    open.length > 0 && form.control({ anyOf: open }, label, { root: question.schema });
  return [
    control?.element,
    buttons(
      control && button(verb, () => answer(control), "primary"),
      choices.map((value) => button(choiceText(value), give(value), tones.get(value))),
    ),
  ];
}

function approvalControls(form, { about, arguments_schema: schema }, answer) {
  const reason = h("input", { placeholder: "Reason (optional)", "aria-label": "Reason" });
  drafted(reason, partOf(form.draft, "Reason"));
  let editor = null;
  const decide = (approved, permanent = false) =>
    answer(approved ? editor : null, (edited) => {
      const decision = JSON.stringify({ approved, permanent, reason: reason.value });
      const isChanged = edited && pretty(parseJson(edited)) !== pretty(about.arguments);
      return isChanged ? `${decision.slice(0, -1)},"arguments":${edited}}` : decision;
    });
  const approve = button("", () => decide(true), "primary");
  const fields = h("div");
  // The fields cannot be folded away: what would be approved is always in sight.
  const showEditor = () => {
    const isEditing = schema && form.draft.isEditing;
    editor = isEditing ? form.control(schema, "Arguments", { value: about.arguments }) : null;
    fill(fields, editor?.element);
    fill(edit, editor ? "Discard the changes" : "Change the arguments");
    fill(approve, editor ? "Approve as changed" : "Approve");
  };
  const edit = button("", () => {
    form.draft.isEditing = !editor;
    if (editor) dropPartOf(form.draft, "Arguments");
    showEditor();
    edit.dispatchEvent(new Event("input", { bubbles: true }));
  });
  showEditor();
  return [
    schema && buttons(edit),
    fields,
    buttons(
      approve,
      about?.requires_approval === "once" && button("Approve always", () => decide(true, true)),
      button("Deny", () => decide(false), "danger"),
      reason,
    ),
  ];
}

function doubtControls(form, question, options, answer, give) {
  const { accept, retry, advice } = question.doubt;
  const { result } = options.find((option) => option.properties).properties;
  const root = question.schema;
  const known = "new_keys" in question.about ? undefined : question.about.result;
  // Of a tool's result a person gives the text. Any files and changes that are known go with it.
  const isOfTool = optionsOf(result, root).some((option) => option.title === "ToolResult");
  const rest = isOfTool && typeof known === "object" && known;
  const control = form.control(isOfTool ? { type: "string" } : result, "Result", {
    root,
    value: rest ? rest.text : known,
  });
  const whole = (json) => (rest ? JSON.stringify({ ...rest, text: JSON.parse(json) }) : json);
  return [
    control.element,
    buttons(
      button(accept, () => answer(control, (json) => `{"result":${whole(json)}}`)),
      button(retry, give("retry")),
      button("Give up", give("fail"), "danger"),
    ),
    advice && h("p.facts.advice", advice),
  ];
}

const changesControl = (form) =>
  form.control({}, "Changes to the state", {
    isRequired: false,
    example: '{"field": "new value"}',
  });

function breakpointControls(form, answer) {
  const changes = changesControl(form);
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
