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

/** `turns` are those of the run's conversation where a server knows them, each with its `link`. */
function totalsParts({ run, turns }, link) {
  const linked = ([id, name, ...cells]) => [link(id, name), ...cells];
  const several = (items) => (items.length > 1 ? items : []);
  return [
    totalsTable("Turn", "Steps", several(turns), (turn) => [turn.link, ...turn.total]),
    totalsTable("Model", "Calls", run.by_model, linked),
    totalsTable("Node", "Visits", run.by_node, linked),
    totalsTable("Round of this turn", "Steps", several(run.tracks[0].rounds), linked),
  ];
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

  /** `viewer` has select(id) and link(id, ...content). */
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
      fill(this.#totals, totalsParts(scene, this.#viewer.link));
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
      { onclick: () => this.#viewer.select(row.id) },
      label,
      h("span.bars", bars.map(bar)),
      h("span.facts", note),
    );
  }
}
