// The list of runs.

const STATUSES = ["running", "paused", "waiting", "done", "failed", "cancelled"];
const COLUMNS = ["Run", "Graph", "Status", "Steps", "Tokens", "Builds on", "Started"];

function runsPage(query, signal) {
  const list = h("div");
  const draw = redrawn(list, ({ runs, more }) => [
    runs.length ? runTable(runs, query) : noRuns(query),
    pager("runs", query, more),
  ]);
  keepFresh(signal, async () => draw(await request("runs", { query, signal })));
  return {
    title: "Runs",
    element: h("main.page", h("div.bar", h("h1", "Runs"), filters(query)), list),
  };
}

function filters(query) {
  const apply = (event) => {
    event.preventDefault();
    location.hash = address("runs", Object.fromEntries(new FormData(form)));
  };
  const input = (name, label) =>
    h("input", {
      name,
      value: query[name] ?? "",
      placeholder: label,
      "aria-label": label,
      size: 14,
    });
  const status = h(
    "select",
    { name: "status", "aria-label": "Status", onchange: apply },
    h("option", { value: "" }, "Any status"),
    STATUSES.map((name) => h("option", name)),
  );
  status.value = query.status ?? "";
  const form = h(
    "form.filters",
    { onsubmit: apply },
    status,
    input("graph", "Graph name"),
    input("prefix", "Start of an id"),
    h("button.plain", "Filter"),
  );
  return form;
}

function runTable(runs, query) {
  const line = (run) =>
    h(
      "tr",
      h("td", runLink(run.id), run.key && h("div.facts", run.key)),
      h(
        "td",
        h(
          "a.quiet",
          {
            href: address("runs", { status: query.status, graph: run.graph }),
            title: "Only this graph",
          },
          run.graph,
        ),
      ),
      h("td", badge(run.status), run.node && h("span.facts", ` in ${run.node}`), waitLine(run)),
      h("td", run.steps.toLocaleString("en")),
      h("td", run.tokens && run.tokens.toLocaleString("en")),
      h("td", run.parent && runLink(run.parent)),
      h("td.facts", localTime(run.created)),
    );
  return h(
    "table",
    h(
      "thead",
      h(
        "tr",
        COLUMNS.map((name) => h("th", name)),
      ),
    ),
    h("tbody", runs.map(line)),
  );
}

function waitLine({ waits_for, wakes_at }) {
  const what = waits_for && !["answer", "clock"].includes(waits_for) && `for ${waits_for}`;
  const parts = [what, wakes_at && `until ${localTime(wakes_at)}`].filter(Boolean);
  return parts.length > 0 && h("div.facts", parts.join(", "));
}

function noRuns(query) {
  const isFiltered = Object.values(query).some(Boolean);
  return h(
    "p.empty",
    isFiltered
      ? "No run matches."
      : ["No runs yet. Start one with ", h("code", "agentgraph run refund")],
  );
}
