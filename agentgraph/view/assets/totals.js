// Where time and tokens went, summed for each turn, node and model.

const MOST_TOTALS_SHOWN = 12;

/** The step that took longest by itself, and the one that spent most. */
function extremesOf(rows) {
  const most = (measure) => {
    let [found, highest] = [null, 0];
    for (const row of rows) {
      const amount = measure(row.step);
      if (amount > highest) [found, highest] = [row, amount];
    }
    return found;
  };
  const longestCall = (step) =>
    (step.effects ?? []).reduce((s, e) => Math.max(s, effectSeconds(e)), 0);
  return {
    slowest: most((step) => (step.children || !step.arrow ? longestCall(step) : step.seconds)),
    dearest: most((step) => (step.effects ? dearness(sumSpent(step.effects)) : 0)),
  };
}

/** `turns` are those of the run's conversation where a server knows them, each with its `link`. */
function totalsParts({ run, rows, turns }, link) {
  const [rounds, nodes, models] = [new Map(), new Map(), new Map()];
  const add = (groups, name, row, count, seconds, spenders) => {
    if (!groups.has(name))
      groups.set(name, { name: link(row.id, name), count: 0, seconds: 0, spenders: [] });
    const group = groups.get(name);
    group.count += count;
    group.seconds += seconds;
    for (const spender of spenders ?? []) group.spenders.push(spender);
  };
  let round = 0;
  for (const row of rows) {
    const { step, track, parent } = row;
    const seconds = step.seconds ?? (step.effects ?? []).reduce((s, e) => s + effectSeconds(e), 0);
    add(nodes, parent ? `${track.graph} › ${step.node}` : step.node, row, 1, seconds, step.effects);
    for (const effect of modelCalls(step)) {
      add(models, effect.model ?? "not recorded", row, 1, effectSeconds(effect), [effect]);
    }
    if (!parent && /(^|\.)think$/.test(step.node)) round++;
    if (run.tracks[0].tools && round) {
      add(rounds, `Round ${round}`, row, parent ? 0 : 1, parent ? 0 : seconds, step.effects);
    }
  }
  const byTime = (groups) => [...groups.values()].sort((one, other) => other.seconds - one.seconds);
  return [
    totalsTable("Turn", "Steps", turns.length > 1 ? turns.map(turnTotal) : []),
    totalsTable("Model", "Calls", byTime(models)),
    totalsTable("Node", "Visits", byTime(nodes)),
    totalsTable("Round of this turn", "Steps", rounds.size > 1 ? [...rounds.values()] : []),
  ];
}

const turnTotal = ({ link, steps, created, updated, tokens }) => ({
  name: link,
  count: steps,
  seconds: updated - created,
  spenders: [{ spent: { tokens } }],
});

function totalsTable(title, counts, groups) {
  if (groups.length === 0) return null;
  const line = ({ name, count, seconds, spenders }) =>
    h(
      "tr",
      h("td", name),
      [number(count), duration(seconds), spentText(sumSpent(spenders))].map((text) =>
        h("td", text),
      ),
    );
  const body = h("tbody", groups.slice(0, MOST_TOTALS_SHOWN).map(line));
  if (groups.length > MOST_TOTALS_SHOWN) {
    const all = button(`Show all ${number(groups.length)}`, () => fill(body, groups.map(line)));
    body.append(h("tr", h("td", { colspan: 4 }, all)));
  }
  const head = h(
    "tr",
    [title, counts, "Time", "Spent"].map((name) => h("th", name)),
  );
  return h("table.totals", { "aria-label": `By ${title.toLowerCase()}` }, h("thead", head), body);
}
