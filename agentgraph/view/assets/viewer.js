// The viewer: a run's views, kept on one selected step.

const MOST_CHILDREN_OPEN = 3;

class Viewer {
  /** All that the panes show. It is replaced and never changed, so a pane can tell what is new. */
  #scene = {
    run: null,
    rows: [],
    listed: [],
    selected: null,
    pattern: null,
    view: "steps",
    turns: [],
  };
  #options;
  #opened = new Map();
  #heading = h("div.heading");
  #problem = h("div.problems");
  #replaced = h("div");
  #astray = h("p.astray", { role: "alert" });
  #toolbar = new Toolbar(this);
  #picture = new PicturePane((id) => this.#pick(id));
  #panes = {
    steps: new Timeline(this),
    conversation: new Conversation(this),
    time: new Waterfall(this),
  };
  #detail;
  #marker;

  /**
   * `linkTo({ step, view })` is an address. `tools` go beside the heading, `notices` beneath it,
   * `lead` above the step, and `actionsFor(row)` gives what goes at its foot. `onSelect` is called
   * when the reader goes to another step. `linkToRun(id, view)` is the address of another run,
   * where there is one. See also `stepParts`.
   */
  constructor(options) {
    this.#options = options;
    this.#detail = new DetailPane({ ...options, link: this.link });
    const bar = h("div.bar", this.#heading, h("div.tools", options.tools));
    this.element = h(
      "main.viewer",
      h("header.run", bar, this.#problem, this.#replaced, options.notices, this.#astray),
      this.#toolbar.element,
      this.#picture.element,
      Object.values(this.#panes).map((pane) => pane.element),
      this.#detail.element,
    );
    this.#marker = new Marker(this.element);
    this.#showPanes();
  }

  /** A link to a step. */
  link = (id, ...content) => {
    const onclick = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      this.open(id);
    };
    return h("a", { href: this.#address(id), onclick }, content);
  };

  /** A link to another turn of the conversation. A saved file has only its id. */
  turnLink = ({ id }, ...content) => {
    const href = this.#options.linkToRun?.(id, this.#scene.view);
    if (id === this.#scene.run.id) return h("b", content);
    return h(href ? "a" : "span", { href, title: `Run ${id}` }, content);
  };

  /** Show a run, or the same run further on. A reader who was at its end stays at its end. */
  show(run) {
    const { run: was, selected: before } = this.#scene;
    const wasAtEnd = before && !before.step.arrow && before.id === was.focus;
    const follows = before ? wasAtEnd && !this.#detail.isBusy : run.status !== "done";
    const rows = rowsOf(run);
    this.#scene = { ...this.#scene, run, rows };
    fill(this.#heading, headingParts(run));
    fill(
      this.#problem,
      run.problems.map(([text, kind]) => textBlock(text, `p.${kind}`)),
      run.unused_events.length > 0 && textBlock(run.unused_events.join("\n"), "p.text.facts.unused"),
    );
    this.#toolbar.setRun(run);
    this.#picture.show(run.svg);
    this.#list();
    this.#go(this.#find(follows ? run.focus : before?.id) ?? rows[0]);
  }

  /** Add the turns of the run's conversation. */
  showTurns(turns) {
    this.#scene = { ...this.#scene, turns };
    const by = turns.find((turn) => turn.id === this.#scene.run.id)?.replaced_by;
    fill(this.#replaced, by && h("p.warning", `Turn ${by} replaced this one in the thread's history.`));
    this.#list();
    this.#go(this.#scene.selected);
  }

  /** Follow an address. A step that the run does not have gives way to the nearest. */
  visit({ step, view }) {
    this.#scene = { ...this.#scene, view: Object.hasOwn(VIEWS, view) ? view : "steps" };
    this.#showPanes();
    if (step === undefined) return this.#go(this.#scene.selected);
    const [, scope = 0, index] = step.match(/^(?:(\d+)\.)?(\d+)$/) ?? [];
    const last = this.#scene.run.tracks[Number(scope)]?.steps.length - 1;
    const nearest = this.#find(rowId(Number(scope), Math.min(index, last)));
    this.open((nearest ?? this.#scene.selected).id);
    const shown = this.#scene.selected.id;
    fill(
      this.#astray,
      shown !== step && `This run has no step ${step.slice(0, 40)}. This is step ${shown}.`,
    );
    if (shown !== step) scrollTo(0, 0);
  }

  /** Go to a step that was clicked: whatever is searched for, and with the step in view. */
  open(id) {
    if (this.#scene.pattern && !this.#scene.listed.includes(this.#find(id))) this.#setSearch("");
    this.select(id);
    this.#detail.bringIntoView();
  }

  select(id) {
    const row = this.#find(id);
    if (!row) return;
    if (row.id !== this.#scene.selected.id) {
      this.#detail.element.scrollTop = 0;
      this.#options.onSelect?.();
    }
    fill(this.#astray);
    this.#go(row);
    // A notebook's frame has no address of its own.
    if (location.protocol !== "about:") history.replaceState(null, "", this.#address(id));
  }

  setView(view) {
    this.#scene = { ...this.#scene, view };
    this.#showPanes();
    this.select(this.#scene.selected?.id);
  }

  filter() {
    this.#scene = { ...this.#scene, pattern: patternFor(this.#toolbar.search.value) };
    this.#list();
    const { pattern, listed, selected } = this.#scene;
    this.select((!pattern || listed.includes(selected) ? selected : (listed[0] ?? selected))?.id);
    this.#marker.set(pattern);
    if (this.#findsMessages) this.#panes.conversation.move(0);
  }

  move(by) {
    if (this.#findsMessages) {
      const id = this.#panes.conversation.move(by);
      return id ? this.select(id) : this.#go(this.#scene.selected);
    }
    const { view, pattern, rows, listed, selected } = this.#scene;
    const among = view === "time" && !pattern ? rows : listed;
    this.select(among[Math.max(0, Math.min(among.indexOf(selected) + by, among.length - 1))]?.id);
  }

  isOpen(row) {
    return this.#opened.get(row.id) ?? row.step.children.length <= MOST_CHILDREN_OPEN;
  }

  toggle(row) {
    if (!row.step.children) return;
    this.#opened.set(row.id, !this.isOpen(row));
    this.#list();
    this.select(row.id);
  }

  onKey(event) {
    const { key, target } = event;
    const isInSearch = target === this.#toolbar.search;
    if (event.ctrlKey || event.metaKey || event.altKey || !this.#scene.selected) return;
    if (target.matches("input, textarea, select") && !isInSearch) return;
    const [next, previous] = [() => this.move(1), () => this.move(-1)];
    const vertical = { ArrowDown: next, ArrowUp: previous };
    const ends = { Home: () => this.move(-Infinity), End: () => this.move(Infinity) };
    const leaveSearch = () => {
      this.#setSearch("");
      const pane = this.#panes[this.#scene.view].element;
      (pane.querySelector(".rows") ?? pane).focus();
    };
    const keys = isInSearch
      ? { ...vertical, Enter: event.shiftKey ? previous : next, Escape: leaveSearch }
      : {
          ArrowRight: next,
          ArrowLeft: previous,
          "/": () => this.#toolbar.search.focus(),
          ...Object.fromEntries(
            Object.keys(VIEWS).map((view, i) => [i + 1, () => this.setView(view)]),
          ),
          ...(!target.closest(".detail, .conversation, .sums") && { ...vertical, ...ends }),
          ...(!target.matches("a, button, summary") && {
            Enter: () => this.toggle(this.#scene.selected),
          }),
        };
    if (!keys[key]) return;
    event.preventDefault();
    keys[key]();
  }

  get #findsMessages() {
    return this.#scene.view === "conversation" && this.#scene.pattern !== null;
  }

  #address(step) {
    const { view } = this.#scene;
    return this.#options.linkTo({ step, ...(view !== "steps" && { view }) });
  }

  #find(id) {
    return this.#scene.rows.find((row) => row.id === id);
  }

  #setSearch(text) {
    this.#toolbar.search.value = text;
    this.filter();
  }

  #showPanes() {
    const { view } = this.#scene;
    this.#picture.element.hidden = view !== "steps";
    for (const [name, pane] of Object.entries(this.#panes)) pane.element.hidden = name !== view;
  }

  #go(row) {
    if (!this.#scene.pattern && !this.#scene.listed.includes(row)) {
      for (let above = row.parent; above; above = above.parent) this.#opened.set(above.id, true);
      this.#list();
    }
    const scene = (this.#scene = { ...this.#scene, selected: row });
    for (const pane of [this.#panes[scene.view], this.#detail]) pane.show(scene);
    const steps = [scene.listed.indexOf(row), scene.listed.length, "step"];
    this.#toolbar.show(scene, this.#findsMessages ? this.#panes.conversation.found : steps);
    this.#picture.light(row.step);
  }

  #list() {
    const { run, rows, turns, pattern } = this.#scene;
    const isUnfolded = (row) => !row.parent || (this.isOpen(row.parent) && isUnfolded(row.parent));
    const matches = (row) => matchesIn(run, row, turns, pattern).length > 0;
    this.#scene = { ...this.#scene, listed: rows.filter(pattern ? matches : isUnfolded) };
  }

  /** Go to the next step that visited this node or took this edge. */
  #pick(id) {
    const { rows, selected } = this.#scene;
    const at = rows.indexOf(selected) + 1;
    const around = [...rows.slice(at), ...rows.slice(0, at)];
    const row = id && around.find(({ step }) => step.box === id || step.arrow === id);
    if (row) this.open(row.id);
  }
}

const headingParts = (run) => [
  h("h1", run.graph),
  badges(run),
  h("span.facts", run.totals.join(" · ")),
  h("span.facts", localTime(run.started)),
  h("code.facts", run.id),
  nameChips(run),
];

/** What a run is known by. */
const nameChips = ({ key, thread, tags }) =>
  [["thread", thread], ["key", key], ...Object.entries(tags)]
    .filter(([, value]) => value)
    .map(([name, value]) => h("span.chip", h("span", `${name} `), h("bdi", value)));
