// The graph, with the current node and edge lit.

const SMALLEST_LEGIBLE_SCALE = 0.75;
const LARGEST_SCALE = 1.2;

class PicturePane {
  #canvas = h("div.canvas", { tabindex: 0, role: "group", "aria-label": "Graph" });
  #fit = button("Fit", () => this.#toggleFit());
  #fitsWhole = false;
  #source = "";
  #svg = null;
  #lit = [];
  element = h("section.picture", this.#canvas, this.#fit);

  /** `onPick` gets the id of a node or an edge that was clicked. */
  constructor(onPick) {
    this.#canvas.onclick = ({ target }) => onPick(target.closest("g.node, g.edge")?.id);
    new ResizeObserver(() => this.#resize()).observe(this.element);
  }

  show(source) {
    if (source === this.#source) return;
    this.#source = source;
    this.#svg = new DOMParser().parseFromString(source, "image/svg+xml").documentElement;
    const { scrollLeft, scrollTop } = this.#canvas;
    this.#canvas.replaceChildren(this.#svg);
    this.#resize();
    this.#canvas.scrollTo(scrollLeft, scrollTop);
  }

  light({ box, arrow }) {
    for (const part of this.#lit) part.classList.remove("current");
    this.#lit = [box, arrow].map((id) => id && this.#svg.getElementById(id)).filter(Boolean);
    for (const part of this.#lit) part.classList.add("current");
    this.#reveal();
  }

  #toggleFit() {
    this.#fitsWhole = !this.#fitsWhole;
    this.#fit.textContent = this.#fitsWhole ? "Enlarge" : "Fit";
    this.#resize();
  }

  #resize() {
    if (!this.#svg || this.element.hidden) return;
    const { width, height } = this.#svg.viewBox.baseVal;
    const room = this.element.getBoundingClientRect();
    const across = (room.width - 32) / width;
    const whole = Math.max(Math.min(across, (room.height - 32) / height, LARGEST_SCALE), 0.01);
    const scrolled = Math.max(Math.min(across, 1), SMALLEST_LEGIBLE_SCALE);
    const scale = this.#fitsWhole || whole >= SMALLEST_LEGIBLE_SCALE ? whole : scrolled;
    this.#svg.setAttribute("width", width * scale);
    this.#svg.setAttribute("height", height * scale);
    this.#fit.hidden = whole >= SMALLEST_LEGIBLE_SCALE;
    this.#reveal();
  }

  // Not scrollIntoView, which would also scroll the page, or the notebook around it.
  #reveal() {
    const node = this.#lit[0]?.getBoundingClientRect();
    const room = this.#canvas.getBoundingClientRect();
    if (!node) return;
    const offCentre = (low, high) =>
      node[low] < room[low] || node[high] > room[high]
        ? (node[low] + node[high] - room[low] - room[high]) / 2
        : 0;
    this.#canvas.scrollBy(offCentre("left", "right"), offCentre("top", "bottom"));
  }
}
