// A list to choose from. Only the rows in view exist as elements, so its length costs nothing.

const SPARE_ROWS = 6;

class VirtualList {
  #sheet = h("div.sheet", { role: "presentation" });
  #items = [];
  #selected = -1;
  #name;
  #height;
  #build;

  /** `build(item)` gives a row's element, which is `height` pixels high. */
  constructor(name, height, build) {
    [this.#name, this.#height, this.#build] = [name, height, build];
    this.element = h("div.rows", { role: "listbox", tabindex: 0, "aria-label": name }, this.#sheet);
    this.element.onscroll = () => this.#draw();
    new ResizeObserver(() => this.#reveal()).observe(this.element);
  }

  /** `selected` is an index, which is scrolled to if it is new. */
  show(items, selected) {
    const hasMoved = selected !== this.#selected || items.length < this.#items.length;
    [this.#items, this.#selected] = [items, selected];
    this.#sheet.style.height = `${items.length * this.#height}px`;
    this.element.setAttribute("aria-activedescendant", `${this.#name}-${selected}`);
    if (hasMoved) this.#reveal();
    else this.#draw();
  }

  #reveal() {
    const { scrollTop, clientHeight } = this.element;
    const top = this.#selected * this.#height;
    // With a row to spare on either side.
    const lowest = Math.max(scrollTop, top + 2 * this.#height - clientHeight);
    if (top >= 0 && clientHeight) this.element.scrollTop = Math.min(top - this.#height, lowest);
    this.#draw();
  }

  #draw() {
    const { scrollTop, clientHeight } = this.element;
    const first = Math.max(Math.floor(scrollTop / this.#height) - SPARE_ROWS, 0);
    const end = Math.ceil((scrollTop + clientHeight) / this.#height) + SPARE_ROWS;
    const rows = this.#items.slice(first, end).map((item, i) => this.#row(item, first + i));
    fill(this.#sheet, rows);
  }

  #row(item, position) {
    const row = this.#build(item);
    row.id = `${this.#name}-${position}`;
    row.setAttribute("role", "option");
    row.setAttribute("aria-selected", position === this.#selected);
    row.setAttribute("aria-posinset", position + 1);
    row.setAttribute("aria-setsize", this.#items.length);
    row.style.top = `${position * this.#height}px`;
    row.style.height = `${this.#height}px`;
    return row;
  }
}
