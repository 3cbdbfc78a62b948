// The list of runs.

const COLUMNS = ["Run", "About", "Status", "Steps", "Tokens", "Started"];

function runsPage(first, signal) {
  const list = h("div");
  const marker = new Marker(list);
  const filters = new Filters("runs", first, ["search", "graph", "status"]);
  const draw = redrawn(list, ({ runs, more, query }) => [
    runs.length ? runTable(runs, query) : noRuns(filters.isOn),
    pager("runs", query, more),
  ]);
  let marked;
  keepFresh(signal, async () => {
    const { query } = filters;
    const { runs, more, words } = await request("runs", { query, signal });
    if (query !== filters.query) return;
    draw({ runs, more, query });
    if (marked !== query) marker.set(wordsPattern(words));
    marked = query;
  });
  const bar = h("div.bar", h("h1", "Runs"), filters.element);
  return { title: "Runs", element: h("main.page", bar, list) };
}

/** Finds the words of a search, as the server gives them, in text that has its accents and apostrophes. */
function wordsPattern(words) {
  const patterns = words.map((word) => letterPatterns(word).join("['’]*"));
  return words.length ? new RegExp(patterns.join("|"), "iu") : null;
}

function runTable(runs, query) {
  const headings = COLUMNS.map((name) => h("th", name));
  const lines = runs.map((run) => runLine(run, query));
  return h("table.runs", h("thead", h("tr", headings)), h("tbody", lines));
}

function runLine(run, { status }) {
  const only = (filter, title, ...content) =>
    h("a.quiet", { href: address("runs", { status, ...filter }), title }, content);
  const [first, ...others] = nameChips(run);
  const origin = run.forked_from ?? (run.thread ? null : run.parent);
  return h(
    "tr",
    h("td", runLink(run.id), h("div", only({ graph: run.graph }, "Only this graph", run.graph))),
    h(
      "td",
      run.subject && h("a.subject", { href: runAddress(run.id), tabindex: -1 }, run.subject),
      run.problem && h(run.status === "failed" ? "p.amiss.danger" : "p.amiss", run.problem),
      h(
        "p.chips",
        run.thread ? only({ thread: run.thread }, "Only this thread", first) : first,
        others,
        origin && h("span.facts", run.forked_from ? "fork of " : "follows ", runLink(origin)),
      ),
    ),
    h("td", badges(run), run.node && h("span.facts", `in ${run.node}`), waitLine(run)),
    h("td", number(run.steps)),
    h("td", run.tokens && number(run.tokens)),
    h("td.facts", localTime(run.created)),
  );
}

function waitLine({ waits, wakes_at }) {
  const parts = [waits, wakes_at && `until ${localTime(wakes_at)}`].filter(Boolean);
  return parts.length > 0 && h("div.facts", parts.join(", "));
}

const noRuns = (isFiltered) =>
  h(
    "p.empty",
    isFiltered
      ? "No run matches."
      : ["No runs yet. Start one with ", h("code", "agentgraph run refund")],
  );
