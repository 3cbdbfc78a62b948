// The frame around the pages, and which page the address names.

const { store } = parseJson(document.getElementById("data").textContent);
const tabs = {
  runs: h("a", { href: address("runs") }, "Runs"),
  inbox: h("a", { href: address("inbox") }, "Inbox ", waitingCount),
};
let page = null;
let leaving = new AbortController();

function navigate() {
  const url = new URL(location.hash.slice(1), location.origin);
  const [, section, id] = url.pathname.split("/");
  const query = Object.fromEntries(url.searchParams);
  leaving.abort();
  leaving = new AbortController();
  page?.element.remove();
  const isInbox = section === "inbox";
  if (isInbox) page = inboxPage(query, leaving.signal);
  else
    page = id
      ? runPage(decodeURIComponent(id), query, leaving.signal)
      : runsPage(query, leaving.signal);
  tabs.inbox.ariaCurrent = isInbox ? "page" : null;
  tabs.runs.ariaCurrent = isInbox ? null : "page";
  document.title = `${visible(page.title)} · agentgraph`;
  document.body.append(page.element);
}

document.body.append(
  h("nav.top", h("b", "agentgraph"), tabs.runs, tabs.inbox, h("code.facts", store), themeButton()),
  connectionProblem,
);
addEventListener("hashchange", navigate);
addEventListener("keydown", (event) => page.viewer?.onKey(event));
navigate();
