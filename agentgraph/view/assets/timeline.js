// The list of steps. Only the rows in view exist as elements, so its length costs nothing.

const ROW_HEIGHT = 48;
const SPARE_ROWS = 6;

class Timeline {
  #sheet = h("div.sheet", { role: "presentation" });
  #rows = [];
  #selected = null;
  #onSelect;
  #folding;
  element = h("div.rows", { role: "listbox", tabindex: 0, "aria-label": "Steps" }, this.#sheet);

  /** `folding` has isOpen(row) and toggle(row), for steps with children. */
  constructor(onSelect, folding) {
    this.#onSelect = onSelect;
    this.#folding = folding;
    this.element.onscroll = () => this.#draw();
    new ResizeObserver(() => this.#draw()).observe(this.element);
  }

  show(rows, selected) {
    const hasMoved = selected?.id !== this.#selected?.id || rows.length < this.#rows.length;
    [this.#rows, this.#selected] = [rows, selected];
    this.#sheet.style.height = `${rows.length * ROW_HEIGHT}px`;
    const top = rows.indexOf(selected) * ROW_HEIGHT;
    if (hasMoved && top >= 0) {
      // With a row to spare on either side.
      const { scrollTop, clientHeight } = this.element;
      this.element.scrollTop = Math.min(
        top - ROW_HEIGHT,
        Math.max(scrollTop, top + 2 * ROW_HEIGHT - clientHeight),
      );
    }
    this.element.setAttribute("aria-activedescendant", `row-${selected?.id}`);
    this.#draw();
  }

  #draw() {
    const { scrollTop, clientHeight } = this.element;
    const first = Math.max(Math.floor(scrollTop / ROW_HEIGHT) - SPARE_ROWS, 0);
    const end = Math.ceil((scrollTop + clientHeight) / ROW_HEIGHT) + SPARE_ROWS;
    fill(
      this.#sheet,
      this.#rows.slice(first, end).map((row, offset) => this.#row(row, first + offset)),
    );
  }

  #row(row, position) {
    const { step, track } = row;
    const hasFailed =
      step.error || step.failures || step.effects?.some((effect) => effect.errors.length);
    const element = h(
      "div.row",
      {
        id: `row-${row.id}`,
        role: "option",
        "aria-selected": row === this.#selected,
        "aria-posinset": position + 1,
        "aria-setsize": this.#rows.length,
        onclick: () => this.#onSelect(row),
      },
      h("span.number", `${row.index}`),
      h(
        "span.what",
        h("span.line", h("b", step.node), step.edge && h("span.label", step.edge)),
        h("span.gist", gistOf(row)),
      ),
      step.children && this.#foldMark(row),
      !step.arrow
        ? badge(track.status)
        : hasFailed
          ? badge(step.error ? "error" : "raised", "failed")
          : h("span.time", step.time),
    );
    element.classList.toggle("nested", row.depth > 0);
    element.style.top = `${position * ROW_HEIGHT}px`;
    element.style.left = `${Math.min(row.depth, 6) * 14}px`;
    return element;
  }

  #foldMark(row) {
    const onclick = (event) => {
      event.stopPropagation();
      this.#folding.toggle(row);
    };
    return h(
      "span.fold",
      { onclick },
      `${this.#folding.isOpen(row) ? "▾" : "▸"} ${row.step.children.length}`,
    );
  }
}

/** The most telling thing that a step did, in a few words. */
function gistOf({ step, track }) {
  const effects = step.effects ?? [];
  const replies = effects
    .filter((effect) => effect.kind === "model")
    .map((effect) => effect.result?.message);
  const gist =
    step.error ||
    step.failures?.at(-1) ||
    step.questions?.[0].prompt ||
    replies.find((reply) => reply?.text)?.text ||
    replies
      .flatMap((reply) => reply?.tool_calls ?? [])
      .map((call) => `calls ${call.name}`)
      .join(", ") ||
    effects.map((effect) => effect.name).join(", ") ||
    (step.patch
      ? `changes ${[...new Set(step.patch.map((change) => change.path[0] ?? "state"))].join(", ")}`
      : "");
  return [track.key, gist.slice(0, 200)].filter(Boolean).join(" · ");
}
