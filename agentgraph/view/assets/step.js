// One step in full.

const VERBS = { set: "set to", append: "gains", remove: "removed" };

const section = (title, ...content) => h("section", h("h3", title), content);
const sectionOf = (title, items, build) => items?.length && section(title, paged(items, build));

/** `link(id, ...content)` makes a link to a step. `showsQuestion` picks among its questions. */
function stepParts(run, row, { link, showsQuestion = () => true }) {
  const { step, track, index } = row;
  const failures = step.failures ?? [];
  const told = [step.error, ...failures].map((error) => error?.text);
  const hasFailedHere = track.status === "failed" && !step.arrow;
  // An error that no node can catch, such as a limit, ends the run without an attempt.
  const cause = hasFailedHere ? (failures.at(-1) ?? run.error) : null;
  const isFocus = run.status === "failed" && row.id === run.focus;
  const why = step.error ?? cause ?? (isFocus && run.error);
  const attempts = failures.map((error, i) => [i + 1, error]).filter(([, error]) => error !== why);
  return [
    stepHeader(row, link),
    why && section(step.error ? "Handled by an edge" : "Why it failed", failureBlock(why, true)),
    sectionOf("Failed attempts", attempts, ([n, error]) =>
      field(`Attempt ${n}`, failureBlock(error)),
    ),
    index === 0 && section("Input", inputParts(track)),
    sectionOf("Races", step.races, (result) => h("p.race", result)),
    sectionOf("Calls", step.effects, (effect) => effectCard(run, effect, told)),
    sectionOf("Calls that did not run", step.refusals, refusalCard),
    sectionOf("Questions", step.questions?.filter(showsQuestion), questionCard),
    sectionOf("Children", troubledFirst(run, step.children), (scope) =>
      childLine(run, scope, link),
    ),
    step.arrow &&
      (sectionOf("Changes", step.patch, changeBlock) ?? section("Changes", h("p.facts", "None."))),
    section(
      "State",
      disclosure("Before this step", () => jsonBlock(stateBefore(track, index))),
      step.arrow &&
        disclosure("After this step", () =>
          jsonBlock(applyPatch(stateBefore(track, index), step.patch)),
        ),
    ),
  ];
}

function stepHeader({ id, index, parent, step, track }, link) {
  const caller = parent && [
    ` of ${track.graph}, called as ${track.key} by `,
    link(parent.id, parent.step.node),
  ];
  return h(
    "header.step",
    h("p.facts", link(id, `Step ${index}`), caller),
    h(
      "h2",
      h("bdi", step.node),
      step.arrow ? wayOut(step) : badge(track.status),
      h("span.facts", [step.time, step.spent].filter(Boolean).join(" · ")),
    ),
  );
}

function inputParts(track) {
  const state = stateBefore(track, 0);
  if (!track.tools) return valueBlock(state);
  const query = state.messages[state.first];
  return [query && messageParts(query), toolsLine(track)];
}

const toolsLine = ({ tools }) => tools?.length > 0 && h("p.facts", `Tools: ${tools.join(", ")}`);

function troubledFirst(run, scopes) {
  const rank = (scope) => ({ failed: 0, done: 2 })[run.tracks[scope].status] ?? 1;
  return scopes?.toSorted((one, other) => rank(one) - rank(other));
}

function childLine(run, scope, link) {
  const { key, graph, steps, status, tools } = run.tracks[scope];
  const facts = [graph !== key && graph, counted(steps.length, "step"), tools?.join(", ")];
  return h(
    "p.child",
    link(rowId(scope, status === "done" ? 0 : steps.length - 1), key),
    h("span.facts", facts.filter(Boolean).join(" · ")),
    badge(status),
  );
}

function wayOut({ edge, target }) {
  return h("span.way", edge && h("bdi.label", edge), "→", h("bdi", target ?? "END"));
}

function changeBlock({ op, path, value, start, stop }) {
  const place = path.map((part) => (typeof part === "number" ? `[${part}]` : `.${part}`)).join("");
  const verb = VERBS[op] ?? `items ${start}:${stop} become`;
  const items = Array.isArray(value) ? value : [value];
  const isTalk = items.length > 0 && items.every(isMessage);
  const content =
    op !== "remove" && (isTalk ? h("div.talk", paged(items, messageBlock)) : valueBlock(value));
  return h(
    "div.change",
    h("code", place.replace(/^\./, "") || "state"),
    h("span.facts", verb),
    content,
  );
}
