// The steps, one row each.

class Timeline {
  #list = new VirtualList("Steps", 48, (row) => this.#row(row));
  #viewer;
  #scene;
  element = h("section.timeline", this.#list.element);

  /** `viewer` has open(id), and isOpen(row) and toggle(row) for steps with children. */
  constructor(viewer) {
    this.#viewer = viewer;
  }

  show(scene) {
    this.#scene = scene;
    this.#list.show(scene.listed, scene.listed.indexOf(scene.selected));
  }

  #row(row) {
    const { step, track } = row;
    const { run, turns, pattern } = this.#scene;
    const [match] = pattern ? matchesIn(run, row, turns, pattern) : [];
    const gist = match ? `${match[0]}: ${snippet(match[1], pattern, 4)}` : step.gist;
    const element = h(
      "div.row",
      { onclick: () => this.#viewer.open(row.id) },
      h("span.number", `${row.index}`),
      h(
        "span.what",
        h("span.line", h("b", step.node), step.edge && h("span.label", step.edge)),
        h("span.gist", [!match && track.key, gist].filter(Boolean).join(" · ")),
      ),
      step.children && this.#foldMark(row),
      step.badge ? badge(step.badge) : h("span.time", step.time),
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
