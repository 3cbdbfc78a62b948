// Time: a bar for each step, try and wait, and the totals beneath.

const MOST_TOTALS_SHOWN = 12;

/** A function from seconds to a share of the width. */
function scaleOf({ stops, last, shrink }) {
  const place = (at) =>
    stops.reduce((x, [start, end]) => x - Math.max(Math.min(at, end) - start, 0) * (1 - shrink), at);
  const width = place(last) || 1;
  return (at) => place(at) / width;
}

/** A step's line, then one for each of its effects and waits. */
const linesOf = (row) => row.step.lanes.map((lane, i) => ({ row, isPart: i > 0, lane }));

function totalsParts({ run, turns }, { link, turnLink }) {
  const linked = ([id, name, ...cells]) => [link(id, name), ...cells];
  const { rounds } = run.tracks[0];
  return [
    turns.length > 1 && turnsTable(turns, turnLink),
    totalsTable("Model", "Calls", run.by_model, linked),
    totalsTable("Node", "Visits", run.by_node, linked),
    rounds.length > 1 && totalsTable("Round of this turn", "Steps", rounds, linked),
  ];
}

/** Every turn, in order until a heading is clicked: then those with the most of that come first. */
function turnsTable(turns, turnLink) {
  const line = (turn) => {
    const name = turnLink(turn, `${turn.number}. ${turn.subject.slice(0, 60)}`);
    const cells = turn.cells.map((cell) => h("td", cell));
    return h("tr", h("td", name, " ", turnBadges(turn, true)), cells);
  };
  const body = h("tbody");
  const sortBy = (column) => {
    const rank = (turn) => (column ? -turn.values[column - 1] : turn.number);
    fill(body, turns.toSorted((one, other) => rank(one) - rank(other)).map(line));
    for (const heading of headings) heading.removeAttribute("aria-sort");
    headings[column].setAttribute("aria-sort", column ? "descending" : "ascending");
  };
  const headings = ["Turn", "Steps", "At work", "Tokens", "Cost"].map((name, column) =>
    h("th", button(name, () => sortBy(column))),
  );
  sortBy(0);
  const head = h("thead", h("tr", headings));
  return h("div.turns", h("table.totals", { "aria-label": "By turn" }, head, body));
}

function totalsTable(title, counts, totals, cellsOf) {
  if (totals.length === 0) return null;
  const cells = (tag, contents) => contents.map((content) => h(tag, content));
  const line = (total) => h("tr", cells("td", cellsOf(total)));
  const body = h("tbody", totals.slice(0, MOST_TOTALS_SHOWN).map(line));
  if (totals.length > MOST_TOTALS_SHOWN) {
    const all = button(`Show all ${number(totals.length)}`, () => fill(body, totals.map(line)));
    body.append(h("tr", h("td", { colspan: 4 }, all)));
  }
  const head = h("thead", h("tr", cells("th", [title, counts, "Time", "Spent"])));
  return h("table.totals", { "aria-label": `By ${title.toLowerCase()}` }, head, body);
}

class Waterfall {
  #list = new VirtualList("Waterfall", 24, (line) => this.#line(line));
  #caption = h("p.facts.caption");
  #totals = h("div.sums", { tabindex: 0, role: "group", "aria-label": "Totals" });
  #viewer;
  #scene = {};
  #lines = [];
  #scale;
  element = h("section.waterfall", this.#caption, this.#list.element, this.#totals);

  /** `viewer` has open(id), link(id, ...content) and turnLink(turn, ...content). */
  constructor(viewer) {
    this.#viewer = viewer;
  }

  show(scene) {
    const { run, rows, listed, pattern, selected, turns } = scene;
    if (run !== this.#scene.run || pattern !== this.#scene.pattern) {
      this.#lines = (pattern ? listed : rows).flatMap(linesOf);
    }
    if (run !== this.#scene.run || turns !== this.#scene.turns) {
      this.#scale = scaleOf(run.scale);
      const key = (tone, text) => h("span.key", h("i", { "data-tone": tone }), text);
      const tones = {
        step: "step",
        model: "model",
        tool: "tool or effect",
        wait: "wait",
        failed: "failed",
      };
      fill(
        this.#caption,
        h("span", run.scale.caption),
        Object.entries(tones).map((pair) => key(...pair)),
      );
      fill(this.#totals, totalsParts(scene, this.#viewer));
    }
    this.#scene = scene;
    this.#list.show(
      this.#lines,
      this.#lines.findIndex((line) => line.row === selected),
    );
  }

  #line({ row, isPart, lane: [name, note, ...bars] }) {
    const bar = ([start, end, tone, title]) => {
      const element = h("i", { "data-tone": tone, title });
      const [left, right] = [start, end].map(this.#scale);
      element.style.left = `${left * 100}%`;
      element.style.width = `${(right - left) * 100}%`;
      return element;
    };
    const label = h(isPart ? "span.part" : "b", name);
    label.style.paddingLeft = `${Math.min(row.depth + (isPart ? 1 : 0), 6) * 12}px`;
    return h(
      "div.lane",
      { onclick: () => this.#viewer.open(row.id) },
      label,
      h("span.bars", bars.map(bar)),
      h("span.facts", note),
    );
  }
}
