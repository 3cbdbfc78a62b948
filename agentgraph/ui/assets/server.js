// Talking to the server, and the addresses of pages.

const TOKEN = new URLSearchParams(location.search).get("token");
const POLL_MILLISECONDS = 700;
const waitingCount = h("span");
const connectionProblem = h("div.connection", { role: "alert" });

class Unreachable extends Error {}

const withoutBlanks = (values) =>
  Object.fromEntries(Object.entries(values).filter(([, value]) => value));
const serverUrl = (path, query = {}) =>
  `${path}?${new URLSearchParams({ ...withoutBlanks(query), token: TOKEN })}`;

function address(path, query = {}) {
  const search = new URLSearchParams(withoutBlanks(query)).toString();
  return `#/${path}${search && `?${search}`}`;
}

const runPath = (id) => `runs/${encodeURIComponent(id)}`;
const runAddress = (id, step) => address(runPath(id), { step: step?.toString() });
const runLink = (id, step) => h("a", { href: runAddress(id, step) }, h("code", id.slice(0, 8)));

/** The server's JSON. With a `body` it is a POST. Throws an error that is fit to show. */
async function request(path, { query, body, signal } = {}) {
  const post = body && {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  };
  const response = await fetch(serverUrl(`api/${path}`, query), { signal, ...post }).catch(() => {
    throw new Unreachable(
      "The server does not answer. Start agentgraph ui again, and open the URL that it prints.",
    );
  });
  const text = await response.text();
  if (response.headers.get("Content-Type") !== "application/json") throw new Error(text);
  const data = parseJson(text);
  if (!response.ok) throw new Error(data.error);
  const { waiting } = data;
  if (!body)
    fill(waitingCount, waiting > 0 && badge(waiting > 99 ? "99+" : `${waiting}`, "paused"));
  return data;
}

const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Ask for one of a run's verbs. Gives the id of the run once it is going, or throws its refusal. */
async function perform(id, verb, body) {
  const { action } = await request(`${runPath(id)}/${verb}`, { body });
  for (let wait = 50; ; wait = Math.min(1.5 * wait, POLL_MILLISECONDS / 2)) {
    const { run, refusal } = await request(`actions/${action}`);
    if (run || refusal) refreshSoon();
    if (refusal) throw new Error(refusal);
    if (run) return run;
    await pause(wait);
  }
}

/** Ends the page's wait for its next refresh. */
let refreshSoon = () => {};

/** Call `refresh` now and from then on, until `signal` ends the page. A slow one is called less often. */
async function keepFresh(signal, refresh) {
  while (!signal.aborted) {
    const began = performance.now();
    const hurried = new Promise((resolve) => (refreshSoon = resolve));
    try {
      await refresh();
      fill(connectionProblem);
    } catch (error) {
      if (!signal.aborted) fill(connectionProblem, errorBlock(error.message));
    }
    await Promise.race([hurried, pause(POLL_MILLISECONDS + performance.now() - began)]);
    if (document.hidden)
      await new Promise((resolve) =>
        document.addEventListener("visibilitychange", resolve, { once: true }),
      );
  }
}

function pager(path, query, hasMore) {
  const page = Number(query.page ?? 0);
  const link = (label, to) => h("a", { href: address(path, { ...query, page: to }) }, label);
  return (
    (page > 0 || hasMore) &&
    h(
      "nav.pager",
      { "aria-label": "Pages" },
      page > 0 && link("← Newer", page - 1),
      h("span.facts", `Page ${page + 1}`),
      hasMore && link("Older →", page + 1),
    )
  );
}
