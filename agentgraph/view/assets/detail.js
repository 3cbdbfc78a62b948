// The pane that shows the selected step.

const MOST_MATCHES_SHOWN = 8;

class DetailPane {
  #matches = h("div");
  #step = h("div");
  #actions = h("div");
  #options;
  #shown = { id: null, look: "", actions: "" };

  /** See `Viewer` and `stepParts` for the options. */
  constructor(options) {
    this.#options = options;
    this.element = h("section.detail", { tabindex: 0, "aria-label": "The selected step" }, [
      options.lead,
      this.#matches,
      this.#step,
      this.#actions,
    ]);
  }

  /** Whether the reader has opened a form beneath the step, which moving on would take away. */
  get isBusy() {
    return this.#actions.querySelector("details[open]") !== null;
  }

  show({ run, turns, pattern, selected: row }) {
    const hadFocus = this.element.contains(document.activeElement);
    const { id, step, track } = row;
    const matches = pattern ? matchesIn(run, row, turns, pattern).slice(0, MOST_MATCHES_SHOWN) : [];
    const lines = matches.map(([where, text]) => field(where, h("p", snippet(text, pattern))));
    fill(this.#matches, lines.length > 0 && h("section.matches", h("h3", "Matches"), lines));
    // Left as it is while it is unchanged, so that a live update closes nothing that was opened.
    const children = step.children?.map((scope) => run.tracks[scope]);
    const standing = [
      !step.arrow && track.status,
      children?.map((t) => [t.status, t.steps.length]),
    ];
    const look = JSON.stringify([id, step, standing]);
    if (look !== this.#shown.look) fill(this.#step, stepParts(run, row, this.#options));
    const actions = `${id} ${modelCalls(step).length}`;
    if (id !== this.#shown.id || (actions !== this.#shown.actions && !this.isBusy)) {
      fill(this.#actions, this.#options.actionsFor?.(row));
    }
    this.#shown = { id, look, actions };
    if (hadFocus && !this.element.contains(document.activeElement)) {
      this.element.focus({ preventScroll: true });
    }
  }

  /** On a narrow screen the pane is below the others. Not scrollIntoView, which would also scroll a notebook. */
  bringIntoView() {
    if (matchMedia("(max-width: 760px)").matches)
      scrollBy(0, this.#matches.getBoundingClientRect().top - 12);
  }
}
