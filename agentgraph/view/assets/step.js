// One step in full.

const VERBS = { set: "set to", append: "gains", remove: "removed" };

/** `linkTo` gives the address of a row's id, and `select` goes there. `showsQuestion` picks among its questions. */
function stepParts(run, row, { linkTo, select, showsQuestion = () => true }) {
  const { step, track, index } = row;
  const link = (id, ...content) => {
    const onclick = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      select(id);
    };
    return h("a", { href: linkTo(id), onclick }, content);
  };
  const childLine = (scope) => {
    const { key, graph, steps, status } = run.tracks[scope];
    return h(
      "p.child",
      link(`${scope}.0`, key),
      h("span.facts", `${graph} · ${counted(steps.length, "step")}`),
      badge(status),
    );
  };
  const section = (title, items, build) =>
    items?.length && h("section", h("h3", title), paged(items, build));
  const facts = [step.time, step.tokens && counted(step.tokens, "token")]
    .filter(Boolean)
    .join(" · ");
  return [
    h(
      "header.step",
      h(
        "p.facts",
        link(row.id, `Step ${index}`),
        row.parent && [
          ` of ${track.graph}, called as ${track.key} by `,
          link(row.parent.id, row.parent.step.node),
        ],
      ),
      h(
        "h2",
        h("bdi", step.node),
        step.arrow ? wayOut(step) : badge(track.status),
        h("span.facts", facts),
      ),
    ),
    step.error && errorBlock(step.error),
    section(
      "Failed attempts",
      step.failures?.map((text, i) => [i + 1, text]),
      ([n, text]) => field(`Attempt ${n}`, errorBlock(text)),
    ),
    section("Calls", step.effects, (effect) => effectCard(run, effect, step.failures)),
    section("Questions", step.questions?.filter(showsQuestion), questionCard),
    section("Children", step.children, childLine),
    step.arrow &&
      (section("Changes", step.patch, changeBlock) ??
        h("section", h("h3", "Changes"), h("p.facts", "None."))),
    h(
      "section",
      h("h3", "State"),
      disclosure("Before this step", () => jsonBlock(stateBefore(track, index))),
      step.arrow &&
        disclosure("After this step", () =>
          jsonBlock(applyPatch(stateBefore(track, index), step.patch)),
        ),
    ),
  ];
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
