// Talking to the server, and the addresses of pages.

const TOKEN = new URLSearchParams(location.search).get("token");
const POLL_MILLISECONDS = 700;
const waitingCount = h("span");
const connectionProblem = h("div.connection", { role: "alert" });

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
    throw new Error(
      "The server does not answer. Start agentgraph ui again, and open the URL that it prints.",
    );
  });
  const text = await response.text();
  if (response.headers.get("Content-Type") !== "application/json") throw new Error(text);
  const data = parseJson(text);
  if (!response.ok) throw new Error(data.error);
  fill(
    waitingCount,
    data.waiting > 0 && badge(data.waiting > 99 ? "99+" : `${data.waiting}`, "paused"),
  );
  return data;
}

/** Call `refresh` now and from then on, until `signal` ends the page. A slow one is called less often. */
async function keepFresh(signal, refresh) {
  while (!signal.aborted) {
    const began = performance.now();
    try {
      await refresh();
      fill(connectionProblem);
    } catch (error) {
      if (!signal.aborted) fill(connectionProblem, errorBlock(error.message));
    }
    await new Promise((resolve) =>
      setTimeout(resolve, POLL_MILLISECONDS + performance.now() - began),
    );
    if (document.hidden)
      await new Promise((resolve) =>
        document.addEventListener("visibilitychange", resolve, { once: true }),
      );
  }
}

/** A function that fills `element` with what `build` makes of its data, if the data has changed. */
function redrawn(element, build) {
  let shown;
  return (data) => {
    const json = JSON.stringify(data);
    if (json === shown) return;
    shown = json;
    const focused = element.contains(document.activeElement) && document.activeElement.href;
    fill(element, build(data));
    [...element.querySelectorAll("a")]
      .find((link) => link.href === focused)
      ?.focus({ preventScroll: true });
  };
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

/** Controls that send something. They are off while it is on its way, and show why it was refused. */
function sendingControls(build) {
  const problem = h("div", { role: "alert" });
  const send = async (work) => {
    controls.disabled = true;
    fill(problem);
    try {
      await work();
    } catch (error) {
      fill(problem, errorBlock(error.message));
      controls.disabled = false;
    }
  };
  const controls = h("fieldset", build(send), problem);
  return controls;
}
