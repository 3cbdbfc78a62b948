// The filters of a list. They apply as they are typed, and the address follows.

const STATUSES = [
  "running",
  "crashed",
  "queued",
  "paused",
  "waiting",
  "done",
  "failed",
  "cancelled",
];
const FILTER_TEXTS = {
  search: ["Search", "Search text, key, tag, thread or id"],
  graph: ["Graph name", "Graph"],
};

class Filters {
  /** A new object for each change, so that a late reply to an old one can be told. */
  query;

  constructor(path, query, names, onChange) {
    this.query = query;
    const apply = (event) => {
      event.preventDefault();
      this.query = withoutBlanks({
        thread: query.thread,
        ...Object.fromEntries(new FormData(this.element)),
      });
      history.replaceState(null, "", address(path, this.query));
      onChange?.();
      refreshSoon();
    };
    const thread =
      query.thread &&
      h("a.chip", { href: address(path), title: "Show all threads" }, `thread ${query.thread} ✕`);
    const controls = names.map((name) =>
      Object.assign(filterControl(name), { value: query[name] ?? "" }),
    );
    const ignore = (event) => event.preventDefault();
    this.element = h(
      "form.filters",
      { role: "search", oninput: apply, onsubmit: ignore },
      thread,
      controls,
    );
  }

  get isOn() {
    return Object.values(this.query).some(Boolean);
  }
}

function filterControl(name) {
  if (name === "status") {
    const options = STATUSES.map((status) => h("option", status));
    return h(
      "select",
      { name, "aria-label": "Status" },
      h("option", { value: "" }, "Any status"),
      options,
      h("option", { value: "doubt" }, "in doubt, or call failed"),
    );
  }
  const [label, placeholder] = FILTER_TEXTS[name];
  return h("input", { type: "search", name, placeholder, "aria-label": label, maxlength: 1000 });
}
