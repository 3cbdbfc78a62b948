// The viewer: picture, timeline and step, kept on one selected row.

const MOST_CHILDREN_OPEN = 3;

class Viewer {
  #options;
  #run = null;
  #rows = [];
  #listed = [];
  #selected = null;
  #shownStep = "";
  #opened = new Map();
  #heading = h("div.heading");
  #error = h("div");
  #step = h("div");
  #stepActions = h("div");
  #pane = h("section.detail", { tabindex: 0, "aria-label": "The selected step" });
  #position = h("span.facts", { role: "status" });
  #search = h("input", {
    type: "search",
    placeholder: "Search ( / )",
    "aria-label": "Search steps",
    oninput: () => this.#filter(),
  });
  #picture = new PicturePane((id) => this.#pick(id));
  #timeline = new Timeline((row) => this.select(row.id), {
    isOpen: (row) => this.#isOpen(row),
    toggle: (row) => this.#toggle(row),
  });

  /**
   * `linkTo(id)` is the address of a step. `tools` go beside the heading, `notices` beneath it,
   * `lead` above the step, and `actionsFor(row)` gives what goes at its foot. See also `stepParts`.
   */
  constructor(options) {
    this.#options = options;
    const stepper = (label, text, by) =>
      h("button.plain", { "aria-label": label, onclick: () => this.#move(by) }, text);
    const controls = h(
      "div.controls",
      this.#search,
      this.#position,
      stepper("Previous step", "←", -1),
      stepper("Next step", "→", 1),
    );
    this.element = h(
      "main.viewer",
      h(
        "header.run",
        h("div.bar", this.#heading, h("div.tools", options.tools)),
        this.#error,
        options.notices,
      ),
      this.#picture.element,
      h("section.timeline", controls, this.#timeline.element),
      fill(this.#pane, options.lead, this.#step, this.#stepActions),
    );
  }

  /** Show a run, or the same run further on. A reader who was at its end stays at its end. */
  show(run, wanted) {
    const before = this.#selected;
    const follows = before
      ? before === this.#listed.at(-1) && !before.step.arrow
      : run.status !== "done";
    this.#run = run;
    this.#rows = rowsOf(run);
    fill(
      this.#heading,
      h("h1", run.graph),
      badge(run.status),
      h("span.facts", run.totals.join(" · ")),
      h("span.facts", localTime(run.started)),
      h("code.facts", run.id),
    );
    fill(this.#error, run.error && errorBlock(run.error));
    this.#picture.show(run.svg);
    this.#list();
    const standing =
      run.status === "running"
        ? this.#listed.at(-1)
        : this.#listed.findLast((row) => !row.step.arrow);
    const natural = follows ? (standing ?? this.#listed.at(-1)) : this.#find(before?.id);
    this.#go(this.#find(wanted) ?? natural ?? this.#rows[0]);
  }

  select(id) {
    const row = this.#find(id);
    if (!row) return;
    this.#go(row);
    // A notebook's frame has no address of its own.
    if (location.protocol !== "about:") history.replaceState(null, "", this.#options.linkTo(id));
  }

  onKey(event) {
    const { key, target } = event;
    const isInSearch = target === this.#search;
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (target.matches("input, textarea, select") && !isInSearch) return;
    const next = () => this.#move(1);
    const previous = () => this.#move(-1);
    const vertical = { ArrowDown: next, ArrowUp: previous };
    const ends = { Home: () => this.#move(-Infinity), End: () => this.#move(Infinity) };
    const keys = isInSearch
      ? { ...vertical, Enter: event.shiftKey ? previous : next, Escape: () => this.#leaveSearch() }
      : {
          ArrowRight: next,
          ArrowLeft: previous,
          "/": () => this.#search.focus(),
          ...(!this.#pane.contains(target) && { ...vertical, ...ends }),
          ...(!target.matches("a, button, summary") && {
            Enter: () => this.#toggle(this.#selected),
          }),
        };
    if (!keys[key] || !this.#selected) return;
    event.preventDefault();
    keys[key]();
  }

  #find(id) {
    return id === undefined ? undefined : this.#rows.find((row) => row.id === id);
  }

  #go(row) {
    const hasMoved = row.id !== this.#selected?.id;
    this.#selected = row;
    if (!this.#search.value && !this.#listed.includes(row)) {
      for (let above = row.parent; above; above = above.parent) this.#opened.set(above.id, true);
      this.#list();
    }
    const [at, count] = [this.#listed.indexOf(row) + 1, this.#listed.length];
    fill(this.#position, this.#search.value && (count ? `${at} of ${count}` : "No match"));
    this.#timeline.show(this.#listed, row);
    this.#picture.light(row.step);
    // Left as it is while it is unchanged, so that a live update closes nothing that was opened.
    const children = row.step.children?.map((scope) => [
      this.#run.tracks[scope].status,
      this.#run.tracks[scope].steps.length,
    ]);
    const shown = JSON.stringify([row.id, row.step, !row.step.arrow && row.track.status, children]);
    if (shown !== this.#shownStep) {
      this.#shownStep = shown;
      fill(
        this.#step,
        stepParts(this.#run, row, { ...this.#options, select: (id) => this.select(id) }),
      );
    }
    if (hasMoved) {
      fill(this.#stepActions, this.#options.actionsFor?.(row));
      this.#pane.scrollTop = 0;
    }
  }

  #list() {
    const wanted = this.#search.value.toLowerCase();
    const isUnfolded = (row) => !row.parent || (this.#isOpen(row.parent) && isUnfolded(row.parent));
    const matches = (row) => (row.text ??= searchText(this.#run, row)).includes(wanted);
    this.#listed = this.#rows.filter(wanted ? matches : isUnfolded);
  }

  #filter() {
    this.#list();
    const stays = !this.#search.value || this.#listed.includes(this.#selected);
    this.select(((!stays && this.#listed[0]) || this.#selected)?.id);
  }

  #leaveSearch() {
    this.#search.value = "";
    this.#filter();
    this.#timeline.element.focus();
  }

  #move(by) {
    const at = Math.max(
      0,
      Math.min(this.#listed.indexOf(this.#selected) + by, this.#listed.length - 1),
    );
    this.select(this.#listed[at]?.id);
  }

  /** Go to the next step that visited this node or took this edge. */
  #pick(id) {
    const at = this.#rows.indexOf(this.#selected) + 1;
    const around = [...this.#rows.slice(at), ...this.#rows.slice(0, at)];
    if (id) this.select(around.find(({ step }) => step.box === id || step.arrow === id)?.id);
  }

  #isOpen(row) {
    return this.#opened.get(row.id) ?? row.step.children.length <= MOST_CHILDREN_OPEN;
  }

  #toggle(row) {
    if (!row.step.children) return;
    this.#opened.set(row.id, !this.#isOpen(row));
    this.#list();
    this.select(row.id);
  }
}
