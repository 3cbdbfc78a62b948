// A report on cases, and the viewer on whichever of them the address names.

const report = parseJson(document.getElementById("data").textContent);
const hasControl = report.averages.length > 1;
const hasTrials = report.cases.some(({ trial }) => trial > 0);
const CASES_SHOWN = 3;
const KINDS = { call: "Call", handoff: "Hand-off", approval: "Approval", question: "Question" };
const address = (place) => `#${new URLSearchParams(place)}`;
const capital = (text) => text[0].toUpperCase() + text.slice(1);

function tiles() {
  const tile = ({ outcome, words, counts: [count, control] }) =>
    h(
      "div.tile",
      { "data-outcome": count ? outcome : undefined },
      h("b", number(count)),
      h("span", words),
      hasControl && h("span.facts", `control: ${number(control)}`),
    );
  return h("div.tiles", report.outcomes.map(tile));
}

/** One side of a change, with the arguments that differ marked. */
function callSide(title, call, paths) {
  if (!call) return h("div.side", h("h3", title), h("p.facts", "Nothing"));
  const row = ([name, value]) =>
    h(
      paths.some(([first]) => first === name) ? "div.field.differs" : "div.field",
      h("span.name", name),
      valueBlock(value),
    );
  const place = call.within.length > 0 && h("span.facts", ` in ${call.within.join(" › ")}`);
  return h(
    "div.side",
    h("h3", title),
    h("p", h("span.kind", KINDS[call.kind]), " ", h("b", call.name), place),
    Object.entries(call.arguments).map(row),
  );
}

const answerSide = (title, text) =>
  h("div.side", h("h3", title), text ? textBlock(text) : h("p.facts", "No answer"));

function caseCard(index) {
  const { query, id, trial, change, answers, problem, scores, notes, ...rest } = report.cases[index];
  const facts = [
    hasTrials && `trial ${trial + 1}`,
    ...Object.entries(scores).map(([name, score]) => `${name} ${score.toFixed(2)}`),
    rest.control && `control: ${rest.control}`,
    rest.took,
  ];
  const links = [
    rest.run && h("a", { href: address({ case: index }) }, "Open"),
    rest.recorded && h("a", { href: address({ case: index, side: "recorded" }) }, "Recorded run"),
  ];
  const sides = change
    ? [callSide("Recorded", change.then, change.paths), callSide("Now", change.now, change.paths)]
    : id && answers && answers.some(Boolean) && answers.map((a, i) => answerSide(i ? "Now" : "Recorded", a));
  return h(
    "article.card",
    h("header", h("b", query || id), h("span.facts", facts.filter(Boolean).join(" · "), links)),
    sides ? h("div.sides", sides) : problem && textBlock(problem),
    Object.entries(notes).map(([name, note]) => h("p.facts", `${name}: ${note}`)),
  );
}

function outcomeSection({ outcome, words, groups }) {
  const group = ({ title, cases }) => {
    const shown = outcome === "same" ? 0 : CASES_SHOWN;
    const rest = cases.slice(shown);
    return [
      title && h("h4", h("span.badge", counted(cases.length, "case")), " ", title),
      cases.slice(0, shown).map(caseCard),
      rest.length > 0 &&
        disclosure(`${number(rest.length)} ${shown ? "more" : "in all"}`, () => paged(rest, caseCard)),
    ];
  };
  return groups.length > 0 && h("section", { "data-outcome": outcome }, h("h2", capital(words)), paged(groups, group));
}

/** A mean as a dot and its interval as a bar. A difference is drawn around zero. */
function intervalBar(score) {
  const { mean, low, high, verdict } = score;
  // Scores between 0 and 1 share a scale, so that their bars can be compared.
  const isShare = ({ means }) => means.every((value) => value >= 0 && value <= 1);
  const alike = isShare(score) ? report.scores.filter(isShare) : [score];
  const ends = alike.flatMap((one) => [one.mean, one.low ?? one.mean, one.high ?? one.mean]);
  const reach = Math.max(...ends.map(Math.abs), 0.1) * 1.15;
  const [from, to] = hasControl ? [-reach, reach] : [Math.min(0, ...ends), Math.max(1, ...ends)];
  const placed = (selector, start, end = start) => {
    const part = h(selector);
    part.style.left = `${((start - from) / (to - from)) * 100}%`;
    part.style.width = `${((end - start) / (to - from)) * 100}%`;
    return part;
  };
  return h(
    "div.interval",
    { "data-verdict": verdict ?? undefined },
    placed("i.zero", 0),
    low !== null && placed("i.range", low, high),
    placed("i.mean", mean),
  );
}

function scoreSection() {
  const tones = { fell: "failed", rose: "done", "too few cases to tell": "paused" };
  const row = (score) =>
    h(
      "tr",
      h("td", h("b", score.name)),
      hasControl && score.means.map((mean) => h("td", mean)),
      h("td.drawn", intervalBar(score)),
      h("td", score.words),
      h("td", score.verdict && badge(score.verdict, tones[score.verdict])),
    );
  const spent = (name) =>
    h(
      "tr",
      h("td", `${capital(name)} per case`),
      report.averages.map((side) => h("td", side[name])),
      h("td.facts", { colspan: 3 }, name === "cost" && report.recorded_cost && `recorded: ${report.recorded_cost}`),
    );
  const heads = hasControl ? ["", "Now", "Control", "Difference", "", ""] : ["", "Mean", "", ""];
  const table = h(
    "table",
    h("thead", h("tr", heads.map((head) => h("th", head)))),
    h("tbody", report.scores.map(row), ["cost", "time", "tokens"].map(spent)),
  );
  return h("section.scores", h("h2", "Scores, cost and time"), h("div.wide", table));
}

const sections = report.outcomes.map(outcomeSection);
const changesFirst = report.outcomes[0].outcome === "changed_actions" ? sections.splice(0, 1) : [];
const overview = h(
  "main.report",
  h("header.bar", h("div", h("h1", report.title), h("p.facts", report.headline)), themeButton()),
  report.caveats.map((line) => h("p.warning", line)),
  tiles(),
  changesFirst,
  scoreSection(),
  sections,
);
let opened = null;

/** Show the case that the address names, or else the overview, where the reader left it. */
function route() {
  const place = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const side = place.side === "recorded" ? "recorded" : "run";
  const found = report.cases[place.case];
  const own = { case: place.case, ...(side === "recorded" && { side }) };
  if (opened?.address !== address(own)) {
    opened?.viewer.element.remove();
    opened = found?.[side] ? { address: address(own), viewer: viewerOf(found, side, own) } : null;
  }
  overview.classList.toggle("covered", opened !== null);
  opened?.viewer.visit(place);
}

function viewerOf(found, side, own) {
  const run = merged(null, parseJson(found[side]));
  const [twin, label] = side === "run" ? ["recorded", "Recorded run"] : ["run", "This case now"];
  const viewer = new Viewer({
    linkTo: (place) => address({ ...own, ...place }),
    tools: [
      h("a", { href: "#" }, "← Report"),
      found[twin] && h("a", { href: address({ ...own, side: twin }) }, label),
    ],
    notices:
      found.recorded &&
      h("p.facts", side === "run" ? "A backtest: none of its writes ran." : "The recorded run."),
  });
  document.body.append(viewer.element);
  viewer.show({ ...run, svg: report.pictures[run.svg] });
  return viewer;
}

document.body.append(overview);
route();
addEventListener("keydown", (event) => opened?.viewer.onKey(event));
addEventListener("hashchange", route);
