// One run: the viewer, kept up to date, with its relatives, its open questions,
// recovering and forking.

const RECOVERABLE = ["failed", "crashed", "cancelled"];

/** `name` is an id, its start, or "last". */
function runPage(name, query, signal) {
  let latest = null;
  let run = null;
  const relatives = h("div.relatives");
  const asking = h("div.asking");
  const recovering = h("div.asking");
  const tools = h("div");
  const viewer = new Viewer({
    linkTo: (step) => runAddress(run.id, step),
    tools,
    notices: relatives,
    lead: [recovering, asking],
    showsQuestion: (question) => !latest.questions.some((open) => open.id === question.id),
    actionsFor: (row) => !row.parent && forkForm(run.id, row.index, latest.obstacle),
  });
  const drawRelatives = redrawn(relatives, relativesLines);
  const forms = new Map();
  const formFor = (question) => {
    const key = questionKey(question);
    if (!forms.has(key))
      forms.set(key, card("Waiting", `in ${question.node}`, [], questionForm(question)));
    return forms.get(key);
  };
  const drawQuestions = redrawn(asking, (questions) => questions.map(formFor));
  const drawRecovery = redrawn(recovering, recoveryCard);
  keepFresh(signal, async () => {
    latest = await request(runPath(run?.id ?? name), { query: { seen: run?.events }, signal });
    const { document: newer, summary, offspring, questions, obstacle } = latest;
    const isFirst = run === null;
    run = newer ?? run;
    if (isFirst) fill(tools, saveLink(run.id));
    // A journal says "running" also of a run that has crashed, or is queued for a worker.
    const isActive = (part) => ["running", "crashed", "queued"].includes(part.status);
    const isMislabelled = isActive(run) && isActive(summary) && run.status !== summary.status;
    if (isMislabelled) {
      for (const part of [run, ...Object.values(run.tracks)].filter(isActive))
        part.status = summary.status;
    }
    if (newer || isMislabelled) viewer.show(run, isFirst ? query.step : undefined);
    drawRelatives({ parent: run.parent, offspring });
    drawQuestions(questions);
    // With its count of events, a run that has failed again gets a fresh button.
    drawRecovery({ ...summary, obstacle, events: run.events });
  });
  return { title: `Run ${name}`, element: viewer.element, viewer };
}

const saveLink = (id) =>
  h("a", { href: serverUrl(`${runPath(id)}.html`), download: `${id}.html` }, "Save as one file");

function relativesLines({ parent, offspring }) {
  return [
    parent &&
      h(
        "span",
        parent.step === null ? "Follows " : `Forked from step ${parent.step} of `,
        runLink(parent.id, parent.step),
      ),
    offspring.map((run) =>
      h(
        "span",
        run.step === null ? "Continued by " : `Forked at step ${run.step} as `,
        runLink(run.id),
        " ",
        badge(run.status),
      ),
    ),
  ];
}

function recoveryCard({ id, status, node, obstacle }) {
  if (!RECOVERABLE.includes(status)) return null;
  const recover = () => request(`${runPath(id)}/recover`, { body: {} });
  const form = [
    h(
      "p.facts",
      "The run goes on where it stopped, with today's code. An effect whose error stopped it runs again, and a finished one does not.",
    ),
    sendingControls((send) =>
      h(
        "div.answers",
        button("Recover", () => send(recover), "primary"),
      ),
    ),
  ];
  return card("Stopped", node && `in ${node}`, [], obstacle ? h("p.facts", obstacle) : form);
}

function forkForm(id, at, obstacle) {
  const changes = h("textarea", {
    rows: 3,
    placeholder: '{"field": "new value"}',
    "aria-label": "Changes to the state",
  });
  const fork = async () => {
    const forked = await request(`${runPath(id)}/fork`, {
      body: { at, changes: changes.value.trim() || "{}" },
    });
    location.hash = runAddress(forked.id);
  };
  const form = () => [
    h(
      "p.facts",
      "A new run starts here, with any fields that you change. Its effects take place for real, and approvals are asked for again.",
    ),
    sendingControls((send) =>
      h(
        "div.answers",
        changes,
        button("Fork", () => send(fork), "primary"),
      ),
    ),
  ];
  return h(
    "section",
    h("h3", "Fork"),
    disclosure("Fork from this step", obstacle ? () => h("p.facts", obstacle) : form),
  );
}
