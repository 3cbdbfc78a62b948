// The steps, one row each.

class Timeline {
  #list = new VirtualList("Steps", 48, (row) => this.#row(row));
  #viewer;
  #scene;
  element = h("section.timeline", this.#list.element);

  /** `viewer` has select(id), and isOpen(row) and toggle(row) for steps with children. */
  constructor(viewer) {
    this.#viewer = viewer;
  }

  show(scene) {
    this.#scene = scene;
    this.#list.show(scene.listed, scene.listed.indexOf(scene.selected));
  }

  #row(row) {
    const { step, track } = row;
    const { run, past, pattern } = this.#scene;
    const [match] = pattern ? matchesIn(run, row, past, pattern) : [];
    const gist = match ? `${match[0]}: ${snippet(match[1], pattern, 4)}` : gistOf(run, row);
    const isLast = row.index === track.steps.length - 1;
    const standing = isLast && track.status !== "done" && track.status;
    const word = standing || troubleIn(run, step);
    const element = h(
      "div.row",
      { onclick: () => this.#viewer.select(row.id) },
      h("span.number", `${row.index}`),
      h(
        "span.what",
        h("span.line", h("b", step.node), step.edge && h("span.label", step.edge)),
        h("span.gist", [!match && track.key, gist.slice(0, 200)].filter(Boolean).join(" · ")),
      ),
      step.children && this.#foldMark(row),
      word ? badge(word) : h("span.time", duration(step.seconds)),
    );
    element.classList.toggle("nested", row.depth > 0);
    element.style.left = `${Math.min(row.depth, 6) * 14}px`;
    return element;
  }

  #foldMark(row) {
    const onclick = (event) => {
      event.stopPropagation();
      this.#viewer.toggle(row);
    };
    const arrow = this.#viewer.isOpen(row) ? "▾" : "▸";
    return h("span.fold", { onclick }, `${arrow} ${row.step.children.length}`);
  }
}

/** The most telling thing that a step did, in a few words. */
function gistOf(run, { step }) {
  const replies = modelCalls(step)
    .map((effect) => effect.result?.message)
    .filter(isMessage);
  const calls = replies.flatMap((reply) => reply.tool_calls);
  const fields = new Set(step.patch?.map((change) => change.path[0] ?? "state"));
  return (
    (step.error ?? step.failures?.at(-1))?.text ||
    step.races?.join(", ") ||
    step.refusals?.map((call) => `${call.name} did not run`).join(", ") ||
    step.questions?.[0].prompt ||
    replies.find((reply) => reply.text)?.text ||
    calls.map((call) => `calls ${call.name}`).join(", ") ||
    step.effects?.map((effect) => effect.name).join(", ") ||
    step.children
      ?.slice(0, 9)
      .map((scope) => run.tracks[scope].key)
      .join(", ") ||
    (fields.size ? `changes ${[...fields].join(", ")}` : "")
  );
}
