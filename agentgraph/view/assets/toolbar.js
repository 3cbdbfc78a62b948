// The views to choose from, the search, and the ways to move.

const VIEWS = { steps: "Steps", conversation: "Conversation", time: "Time" };

class Toolbar {
  #viewer;
  #extremes = {};
  #position = h("span.facts", { role: "status" });
  #tabs = Object.entries(VIEWS).map(([view, label]) =>
    h("button.tab", { "data-view": view, onclick: () => this.#viewer.setView(view) }, label),
  );
  #jumps = {
    failure: button("Failure", () => this.#jump("failure"), "danger"),
    slowest: button("Slowest", () => this.#jump("slowest")),
    dearest: button("Costliest", () => this.#jump("dearest")),
  };
  search = h("input", {
    type: "search",
    placeholder: "Search ( / )",
    "aria-label": "Search steps",
    oninput: () => this.#viewer.filter(),
  });

  /** `viewer` has setView(view), filter(), move(by) and open(id). */
  constructor(viewer) {
    this.#viewer = viewer;
    const stepper = (label, text, by) =>
      h("button.plain", { "aria-label": label, onclick: () => viewer.move(by) }, text);
    this.element = h(
      "div.toolbar",
      h("nav.tabs", { "aria-label": "Views" }, this.#tabs),
      h("div.finder", this.search, this.#position),
      h(
        "div.jumps",
        Object.values(this.#jumps),
        stepper("Previous step", "←", -1),
        stepper("Next step", "→", 1),
      ),
    );
  }

  setRun({ status, focus, slowest, dearest }) {
    this.#extremes = { slowest, dearest, failure: ["failed", "crashed"].includes(status) && focus };
    for (const [name, jump] of Object.entries(this.#jumps)) jump.hidden = !this.#extremes[name];
  }

  /** `found` is the place of the match at hand, how many there are, and what they are. */
  show({ view, pattern }, [place, count, noun]) {
    for (const tab of this.#tabs) tab.setAttribute("aria-pressed", tab.dataset.view === view);
    fill(this.#position, pattern && (count ? `${place + 1} of ${counted(count, noun)}` : "No match"));
  }

  #jump(name) {
    this.#viewer.open(this.#extremes[name]);
  }
}
