// One run: the viewer, kept up to date, with its relatives, its questions and what can be done to it.

/** `name` is an id, its start, a key, or "last". */
function runPage(name, place, signal) {
  let latest = null;
  let run = null;
  const [relatives, replies, tools] = [h("div.relatives"), h("div"), h("div.tools")];
  const [recovering, waking, verbs] = [h("div.cards"), h("div.cards"), h("div.cards")];
  const cards = new Cards({ showsRun: false });
  const viewer = new Viewer({
    linkTo: (where) => address(runPath(run.id), where),
    linkToRun: (id, view) => address(runPath(id), { view }),
    tools,
    notices: relatives,
    // The cards come first, so that nothing that appears can move them.
    lead: [h("div.asking", cards.element, recovering, waking, verbs), replies],
    showsQuestion: (question) => !cards.has(run.id, question.id) || "answer" in question,
    actionsFor: (row) => branchForms(run, row, latest.obstacles.forking, signal),
    onSelect: () => cards.dropClosed(),
  });
  const drawRelatives = redrawn(relatives, relativesLines);
  const drawRecovery = redrawn(recovering, recoveryCard);
  const drawWaking = redrawn(waking, wakingCard);
  const drawTools = redrawn(tools, ({ id, canCancel, isFinished }) => {
    if (!canCancel) verbs.querySelector("[data-kind=cancel]")?.remove();
    const opener = (label, kind, build) =>
      button(label, () => {
        const close = button("Close", () => fill(verbs));
        fill(verbs, card(kind, null, close, build(id)));
        verbs.querySelector("textarea, button").focus({ preventScroll: true });
        verbs.scrollIntoView({ block: "nearest" });
      });
    return [
      !isFinished && opener("Send an event", "Event", eventForm),
      canCancel && opener("Cancel", "Cancel", cancelForm),
      h(
        "a",
        { href: serverUrl(`${runPath(id)}.html`), download: `${id}.html` },
        "Save as one file",
      ),
    ];
  });
  keepFresh(signal, async () => {
    const [{ watched }, asked, isFirst] = [cards, performance.now(), run === null];
    const query = { seen: run?.events, layout: run?.layout, status: run?.status, overdue: run?.overdue, watch: watched };
    latest = await request(runPath(run?.id ?? name), { query, signal });
    const { document: newer, summary, offspring, questions, recovery, obstacles } = latest;
    cards.show(questions, asked, watched);
    if (newer) {
      viewer.show((run = merged(run, newer)));
      fill(replies, bothReplies(run));
    }
    const { id, node } = summary;
    drawWaking({ id, node, waking: latest.waking, events: run.events });
    drawTools({ id, canCancel: !recovery && !latest.is_finished, isFinished: latest.is_finished });
    drawRelatives({ parent: run.parent, offspring });
    // With its count of events, a run that has failed again gets a fresh button.
    drawRecovery({ id, node, recovery, obstacle: obstacles.going_on, events: run.events });
    if (isFirst) viewer.visit(place);
    const hasTurns = run.thread || (run.parent && (run.parent.step === null || run.tracks[0].tools));
    if (hasTurns && (isFirst || (newer && run.status !== "running"))) {
      viewer.showTurns((await request(`${runPath(id)}/past`, { signal })).turns);
    }
  });
  return { title: `Run ${name}`, element: viewer.element, viewer };
}

function branchForms(run, row, obstacle, signal) {
  const unless = (build) => (obstacle ? () => h("p.facts", obstacle) : build);
  const calls = modelCalls(row.step);
  const forms = [
    ...calls.map((effect) =>
      disclosure(
        `Edit the prompt${calls.length > 1 ? ` of ${effect.key}` : ""} and run it again`,
        unless(() => rerunForm(run, effect, signal)),
      ),
    ),
    !row.parent &&
      disclosure(
        "Fork from this step",
        unless(() => forkForm(run.id, row.index)),
      ),
  ].filter(Boolean);
  return forms.length > 0 && !bothReplies(run) && section("Fork", forms);
}

function relativesLines({ parent, offspring }) {
  const origin = parent?.step === null ? "Follows " : `Forked from step ${parent?.step} of `;
  const line = (run) => [
    run.step === null ? "Continued by " : `Forked at step ${run.step} as `,
    runLink(run.id),
    " ",
    badges(run),
  ];
  return [
    parent && h("span", origin, runLink(parent.id, parent.step)),
    offspring.map((run) => h("span", line(run))),
  ];
}
