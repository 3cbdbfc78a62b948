// The conversation, across turns, hand-offs and sub-agents.

const ENTRIES_AT_ONCE = 100;
const MOST_SUBAGENTS_OPEN = 3;

/** A track's entries, each with its step's `id` and its effect. `past` are entries that go before them. */
function talkOf(run, scope, past = []) {
  const { talk, steps } = run.tracks[scope];
  const placed = (part) => ({
    ...part,
    id: "step" in part ? rowId(scope, part.step) : undefined,
    effect: steps[part.step]?.effects?.[part.effect],
    calls: part.calls?.map(placed),
  });
  const earlier = [...past, ...talk.filter((entry) => entry.earlier)];
  const own = talk.filter((entry) => !entry.earlier).map(placed);
  if (earlier.length === 0) return own;
  return [{ heading: "Earlier turns" }, ...earlier, { heading: "This turn" }, ...own];
}

class Conversation {
  #viewer;
  #scene = {};
  #entries = [];
  #built = new Map();
  #range = [0, ENTRIES_AT_ONCE];
  element = h("section.conversation", { tabindex: 0, "aria-label": "Conversation" });

  /** `viewer` has link(id, ...content). */
  constructor(viewer) {
    this.#viewer = viewer;
  }

  show(scene) {
    const { run, past, pattern, selected } = scene;
    const before = this.#scene;
    const isSameText = past === before.past && pattern === before.pattern;
    this.#scene = scene;
    if (!isSameText) this.#built.clear();
    if (!isSameText || run !== before.run) this.#entries = this.#matching(talkOf(run, 0, past));
    const hasMoved = !isSameText || selected.id !== before.selected?.id;
    const at = hasMoved ? this.#placeOf(selected) : -1;
    if (at >= 0 && (at < this.#range[0] || at >= this.#range[1])) {
      this.#range = [Math.max(at - ENTRIES_AT_ONCE / 2, 0), at + ENTRIES_AT_ONCE / 2];
    }
    const elements = this.#draw();
    if (at >= 0) this.#reveal(elements[at - this.#range[0]]);
  }

  /** The last entry at or before a step. */
  #placeOf(row) {
    while (row.parent) row = row.parent;
    const exact = this.#entries.findIndex((entry) => entry.id === row.id);
    const before = this.#entries.findLastIndex((entry) => Number(entry.id) < row.index);
    return this.#scene.pattern ? Math.max(exact, 0) : Math.max(exact < 0 ? before : exact, 0);
  }

  #reveal(element) {
    if (!element) return;
    const [box, room] = [element, this.element].map((part) => part.getBoundingClientRect());
    const isOutside = box.top < room.top || box.top > room.bottom - 80;
    if (isOutside) this.element.scrollTop += box.top - room.top - room.height / 3;
  }

  // An entry keeps its element while it is unchanged, so that an update closes nothing.
  #draw() {
    const [start, end] = this.#range;
    const elements = this.#entries.slice(start, end).map((entry, i) => {
      const { run } = this.#scene;
      const tracks = childrenOf(entry).map((scope) => run.tracks[scope]);
      const look = JSON.stringify([entry, tracks.map((t) => [t.status, t.steps.at(-1)])]);
      if (this.#built.get(start + i)?.look !== look) {
        this.#built.set(start + i, { look, element: this.#entry(entry, tracks.length) });
      }
      return this.#built.get(start + i).element;
    });
    const more = (label, range) =>
      button(label, () => {
        this.#range = range;
        this.#draw();
      });
    const left = this.#entries.length - end;
    const none = this.#scene.pattern ? "No message matches." : "No model was called in this run.";
    const parts = [
      start > 0 &&
        more(`Show earlier (${start} left)`, [Math.max(start - ENTRIES_AT_ONCE, 0), end]),
      ...elements,
      left > 0 && more(`Show more (${left} left)`, [start, end + ENTRIES_AT_ONCE]),
      this.#entries.length === 0 && h("p.empty", none),
    ].filter(Boolean);
    for (const old of [...this.element.children]) if (!parts.includes(old)) old.remove();
    parts.forEach((part, i) => {
      const there = this.element.children[i];
      if (there !== part) this.element.insertBefore(part, there ?? null);
    });
    return elements;
  }

  #matching(entries) {
    const { run, pattern } = this.#scene;
    const matches = (entry) =>
      pattern.test(textOf(entryText(entry))) ||
      childrenOf(entry).some((scope) => talkOf(run, scope).some(matches));
    return pattern ? entries.filter(matches) : entries;
  }

  #entry(entry, siblings) {
    const { id, message, speaker, effect } = entry;
    const { link } = this.#viewer;
    if (entry.heading) return h("h3.divider", entry.heading);
    if (entry.child)
      return this.#child(entry.child, this.#entries.length <= 2 * MOST_SUBAGENTS_OPEN);
    if (entry.ruling) return h("p.ruling", badge("rule", "paused"), " ", link(id, entry.ruling));
    if (entry.ending) return h("div.said", link(id, errorBlock(entry.ending)));
    if (entry.prompt) {
      const isOpen = Boolean(this.#scene.pattern);
      return disclosure(`System prompt of ${speaker}`, () => textBlock(entry.prompt), isOpen);
    }
    const facts = [effect && effectFacts(effect), id && link(id, `step ${id.split(".").at(-1)}`)];
    const element = h(
      "article.said",
      { "data-role": message.role },
      h("header", h("b", speaker ?? message.role), h("span.facts", facts)),
      spokenParts(message),
      entry.calls && entry.calls.map((call) => this.#call(call, siblings)),
    );
    element.classList.toggle("earlier", Boolean(entry.earlier));
    return element;
  }

  #call(call, siblings) {
    const { approval, by, edited, effect, trouble, result, child, id, step } = call;
    const hasTalk = child && this.#scene.run.tracks[child].talk.length > 0;
    const facts = [
      approval && badge(approval),
      by && h("span", `by ${by}`),
      effect ? effectFacts(effect) : trouble && badge(trouble),
      id && this.#viewer.link(id, `step ${step}`),
    ];
    const shown = (message) =>
      message.is_error
        ? errorBlock(message.text ?? "")
        : [textBlock(message.text ?? "", "pre"), attachments(message)];
    return card(
      child ? "Agent" : "Tool",
      call.name,
      facts,
      field("Arguments", textBlock(call.arguments, "pre")),
      edited && field("Changed to", valueBlock(edited)),
      hasTalk && this.#child(child, siblings <= MOST_SUBAGENTS_OPEN),
      result && field("Result", shown(result)),
    );
  }

  #child(scope, isOpen) {
    const { run, pattern } = this.#scene;
    const track = run.tracks[scope];
    const name = track.graph === track.key ? track.key : `${track.graph}, as ${track.key}`;
    const summary = [h("b", name), " ", track.status !== "done" && badge(track.status)];
    const build = () => {
      const entries = this.#matching(talkOf(run, scope));
      const inner = paged(entries, (entry) => this.#entry(entry, childrenOf(entry).length));
      return h("div.subtalk", toolsLine(track), inner);
    };
    return disclosure(summary, build, isOpen || Boolean(pattern));
  }
}

const childrenOf = ({ child, calls }) =>
  [child, ...(calls || []).map((call) => call.child)].filter(Boolean);
