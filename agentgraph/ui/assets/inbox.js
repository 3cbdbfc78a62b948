// Open questions, and the controls that answer them.

function inboxPage(query, signal) {
  const cards = new Map();
  const list = h("div.inbox");
  const foot = h("div");
  const drawFoot = redrawn(foot, ({ isEmpty, problems, more }) => [
    isEmpty && h("p.empty", "No run is waiting for an answer."),
    problems.map(errorBlock),
    pager("inbox", query, more),
  ]);
  keepFresh(signal, async () => {
    const { questions, problems, more } = await request("inbox", { query, signal });
    // A card keeps its place for as long as the page is open, so no button moves under the pointer.
    const open = new Map(questions.map((question) => [questionKey(question), question]));
    for (const [key, question] of open) {
      if (!cards.has(key)) cards.set(key, list.appendChild(inboxCard(question)));
    }
    for (const [key, card] of cards) card.classList.toggle("closed", !open.has(key));
    drawFoot({ isEmpty: open.size === 0, problems, more });
  });
  return { title: "Inbox", element: h("main.page.narrow", h("h1", "Inbox"), list, foot) };
}

// A question whose answer was rejected is asked anew.
const questionKey = ({ run, id, rejections }) => `${run.id} ${id} ${rejections.length}`;

function inboxCard(question) {
  const { run } = question;
  const facts = [
    h("span", `in ${question.node}`),
    runLink(run.id),
    h("span", localTime(question.asked_at)),
  ];
  return card(
    isApproval(question) ? "Approval" : "Question",
    run.graph,
    facts,
    questionForm(question),
  );
}

function questionForm(question) {
  const options = optionsOf(question.schema);
  const about = isApproval(question) ? question.about.arguments : question.about;
  const outcome = h("span.outcome", { role: "status" });
  const controls = (send) => {
    const answer = (json, told = "Answered.") =>
      send(async () => {
        await request(`${runPath(question.run.id)}/answer`, {
          body: { question: question.id, answer: json },
        });
        fill(outcome, told);
      });
    const isYesOrNo = options.some(isDecision) || takesOnly(options, "boolean");
    return h(
      "div.answers",
      (isYesOrNo ? verdictControls : typedControls)(question, options, answer),
      outcome,
    );
  };
  return [
    h("p.text.prompt", question.prompt),
    question.deadline && h("p.facts", `Open until ${localTime(question.deadline)}`),
    // Never cut short, since what is approved has to be seen whole.
    about !== null && h("pre", pretty(about)),
    question.rejections.length > 0 &&
      errorBlock(`The last answer was refused: ${question.rejections.at(-1)}`),
    question.obstacle ? h("p.facts", question.obstacle) : sendingControls(controls),
  ];
}

/** The alternatives in a JSON schema, each followed to its definition. */
function optionsOf(schema) {
  return (schema.anyOf ?? [schema]).map(
    (option) => schema.$defs?.[option.$ref?.split("/").at(-1)] ?? option,
  );
}

const isDecision = (option) =>
  Object.keys(option.properties ?? {})
    .sort()
    .join() === "approved,permanent,reason";
const takesOnly = (options, type) =>
  options.some((option) => option.type === type) &&
  options.every((option) => [type, "null"].includes(option.type));

function verdictControls(question, options, answer) {
  if (!options.some(isDecision))
    return [
      button("Yes", () => answer("true"), "primary"),
      button("No", () => answer("false"), "danger"),
    ];
  const reason = h("input", { placeholder: "Reason (optional)", "aria-label": "Reason" });
  const decide = (approved, permanent = false) =>
    answer(
      JSON.stringify({ approved, permanent, reason: reason.value }),
      approved ? "Approved." : "Denied.",
    );
  return [
    button("Approve", () => decide(true), "primary"),
    question.about?.requires_approval === "once" &&
      button("Approve always", () => decide(true, true)),
    button("Deny", () => decide(false), "danger"),
    reason,
  ];
}

function typedControls({ schema }, options, answer) {
  const choicesOf = (option) =>
    option.enum ?? ("const" in option ? [option.const] : option.type === "null" ? [null] : []);
  const choice = (value) =>
    button((typeof value === "string" && value) || pretty(value), () =>
      answer(JSON.stringify(value)),
    );
  const open = options.filter((option) => choicesOf(option).length === 0);
  const isText = takesOnly(open, "string");
  const text = h("textarea", {
    rows: 2,
    "aria-label": "Answer",
    placeholder: isText
      ? "Text"
      : `JSON: ${open.map((option) => option.type ?? "any value").join(" or ")}`,
  });
  return [
    options.flatMap(choicesOf).map(choice),
    open.length > 0 && [
      text,
      button("Answer", () => answer(isText ? JSON.stringify(text.value) : text.value), "primary"),
      !isText && disclosure("Schema", () => jsonBlock(schema)),
    ],
  ];
}
