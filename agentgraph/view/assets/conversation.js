// The conversation, across turns, hand-offs and sub-agents.

const ENTRIES_AT_ONCE = 100;
const MOST_SUBAGENTS_OPEN = 3;

/** The entries of a track of `owner`, which is a run or an earlier turn. Only a run's have an `id`. */
function talkOf(owner, scope) {
  const placed = (part) => ({
    ...part,
    turn: owner.number && owner.id,
    id: "step" in part && !owner.number ? rowId(scope, part.step) : undefined,
    calls: part.calls?.map(placed),
  });
  return owner.tracks[scope].talk.map(placed);
}

/** A run's entries after those of its earlier turns, or else after the messages that it began with. */
function wholeTalk(run, turns) {
  const talk = talkOf(run, 0);
  const before = turns.slice(0, Math.max(turns.findIndex((turn) => turn.id === run.id), 0));
  const told = before
    .filter((turn) => turn.tracks || turn.replaced_by)
    .flatMap(({ tracks, ...begins }) => {
      const entries = tracks ? talkOf({ tracks, ...begins }, 0) : [];
      const opening = entries.filter((entry) => entry.earlier);
      return [...opening, { begins, isGone: !tracks }, ...entries.slice(opening.length)];
    });
  const [given, own] = [true, undefined].map((is) => talk.filter((entry) => entry.earlier === is));
  const hasHistory = before.some((turn) => turn.tracks);
  const opening = hasHistory || given.length === 0 ? [] : [{ heading: "Earlier turns" }, ...given];
  const earlier = [...opening, ...told];
  return earlier.length ? [...earlier, { heading: "This turn" }, ...own] : own;
}

const isDivider = (entry) => Boolean(entry.heading || entry.begins);

class Conversation {
  #viewer;
  #scene = {};
  #turns = new Map();
  #entries = [];
  #hits = [];
  #hit = 0;
  #built = new Map();
  #range = [0, ENTRIES_AT_ONCE];
  element = h("section.conversation", { tabindex: 0, "aria-label": "Conversation" });

  /** `viewer` has link(id, ...content) and turnLink(turn, ...content). */
  constructor(viewer) {
    this.#viewer = viewer;
  }

  /** The place of the match at hand among the messages that match. */
  get found() {
    return [this.#hit, this.#hits.length, "message"];
  }

  show(scene) {
    const { run, turns, pattern, selected } = scene;
    const before = this.#scene;
    const isSameText = turns === before.turns && pattern === before.pattern;
    this.#scene = scene;
    if (!isSameText) this.#built.clear();
    if (!isSameText || run !== before.run) {
      this.#turns = new Map(turns.map((turn) => [turn.id, turn]));
      this.#entries = this.#matching(wholeTalk(run, turns));
      this.#hits = [...this.#entries.keys()].filter((i) => !isDivider(this.#entries[i]));
      const kept = pattern === before.pattern ? this.#hit : 0;
      this.#hit = Math.max(Math.min(kept, this.#hits.length - 1), 0);
    }
    if (pattern) return this.#goTo(isSameText ? -1 : (this.#hits[this.#hit] ?? 0));
    this.#goTo(!isSameText || selected.id !== before.selected?.id ? this.#placeOf(selected) : -1);
  }

  /** Go on among the messages that match. Gives the id of that message's step, if it has one. */
  move(by) {
    if (this.#hits.length === 0) return undefined;
    this.#hit = Math.max(0, Math.min(this.#hit + by, this.#hits.length - 1));
    this.#goTo(this.#hits[this.#hit]);
    return this.#entries[this.#hits[this.#hit]].id;
  }

  #goTo(at) {
    if (at >= 0 && (at < this.#range[0] || at >= this.#range[1])) {
      this.#range = [Math.max(at - ENTRIES_AT_ONCE / 2, 0), at + ENTRIES_AT_ONCE / 2];
    }
    const element = this.#draw()[at - this.#range[0]];
    // A match is marked, and a long text opened for it, only once it is on the page.
    if (at >= 0) queueMicrotask(() => this.#reveal(element?.querySelector("mark") ?? element));
  }

  /** The last entry at or before a step. */
  #placeOf(row) {
    while (row.parent) row = row.parent;
    const exact = this.#entries.findIndex((entry) => entry.id === row.id);
    const before = this.#entries.findLastIndex((entry) => Number(entry.id) < row.index);
    return Math.max(exact < 0 ? before : exact, 0);
  }

  #ownerOf(entry) {
    return this.#turns.get(entry.turn) ?? this.#scene.run;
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
      const tracks = childrenOf(entry).map((scope) => this.#ownerOf(entry).tracks[scope]);
      const look = JSON.stringify([entry, tracks.map((t) => [t.status, t.steps?.at(-1)])]);
      if (this.#built.get(start + i)?.look !== look) {
        this.#built.set(start + i, { look, element: this.#entry(entry, tracks.length) });
      }
      const { element } = this.#built.get(start + i);
      const isFound = Boolean(this.#scene.pattern) && start + i === this.#hits[this.#hit];
      element.classList.toggle("found", isFound);
      return element;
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

  /** Those that match the search, each after the divider that it stands under. */
  #matching(entries) {
    const { pattern } = this.#scene;
    if (!pattern) return entries;
    const matches = (entry) =>
      pattern.test(textOf(entryText(entry))) ||
      childrenOf(entry).some((scope) => talkOf(this.#ownerOf(entry), scope).some(matches));
    const isTurn = (entry) => entry.begins || entry.heading === "This turn";
    const kept = entries.filter((entry) => isTurn(entry) || matches(entry));
    return kept.filter((entry, i) => !isTurn(entry) || (kept[i + 1] && !isTurn(kept[i + 1])));
  }

  #entry(entry, siblings) {
    const { id, message, speaker, effect, label } = entry;
    const { pattern } = this.#scene;
    const link = (...content) => (id ? this.#viewer.link(id, ...content) : content);
    if (entry.heading) return h("h3.divider", entry.heading);
    if (entry.begins) return this.#turnHeading(entry);
    if (entry.child) return this.#child(entry, this.#entries.length <= 2 * MOST_SUBAGENTS_OPEN);
    if (entry.ruling) return rulingLine(link(entry.ruling));
    if (entry.cue) return h("p.cue.facts", h("b", `${label} `), entry.cue);
    if (entry.ending) return h("div.said", link(errorBlock(entry.ending)));
    if (entry.prompt) {
      const build = () => textBlock(entry.prompt);
      return disclosure(`System prompt of ${speaker}`, build, Boolean(pattern));
    }
    const facts = [effect && effectFacts(effect), id && link(`step ${id.split(".").at(-1)}`)];
    const element = h(
      "article.said",
      { "data-role": message.role },
      h("header", h("b", speaker ?? message.role), label && h("span.kind", label), h("span.facts", facts)),
      spokenParts(message, pattern),
      entry.calls && entry.calls.map((call) => this.#call(call, siblings)),
    );
    element.classList.toggle("earlier", Boolean(entry.earlier));
    return element;
  }

  #turnHeading({ begins: turn, isGone }) {
    const title = this.#viewer.turnLink(turn, `Turn ${turn.number} · `, h("code", turn.id.slice(0, 8)));
    const made = isGone && turn.made.length > 0 && `It called ${turn.made.join(", ")}, which cannot be undone.`;
    return h(
      "div.turn",
      h("h3.divider", title, turnBadges(turn, true)),
      made && h("p.warning", made),
    );
  }

  #call(call, siblings) {
    const { approval, by, edited, effect, status, rulings = [], did, result, child, id, step } = call;
    const hasTalk = child && this.#ownerOf(call).tracks[child].talk.length > 0;
    const facts = [
      approval && badge(approval),
      by && h("span", `by ${by}`),
      effect ? effectFacts(effect) : status && badge(status),
      id && this.#viewer.link(id, `step ${step}`),
    ];
    const shown = (message) =>
      message.is_error
        ? errorBlock(message.text ?? "")
        : [textBlock(message.text ?? "", "pre"), attachments(message)];
    const made = ([name, status]) => h("span", h("code", name), " ", badge(status));
    return card(
      call.kind ?? "Tool",
      call.name,
      facts,
      field("Arguments", textBlock(call.arguments, "pre")),
      edited && field("Changed to", valueBlock(edited)),
      rulings.map(rulingLine),
      did?.length > 0 && field("Effects", did.map(made)),
      hasTalk && this.#child(call, siblings <= MOST_SUBAGENTS_OPEN),
      result && field("Result", shown(result)),
    );
  }

  #child(caller, isOpen) {
    const owner = this.#ownerOf(caller);
    const track = owner.tracks[caller.child];
    const name = track.graph === track.key ? track.key : `${track.graph}, as ${track.key}`;
    const summary = [h("b", name), " ", track.status !== "done" && badge(track.status)];
    const build = () => {
      const entries = this.#matching(talkOf(owner, caller.child));
      const inner = paged(entries, (entry) => this.#entry(entry, childrenOf(entry).length));
      return h("div.subtalk", toolsLine(track), inner);
    };
    return disclosure(summary, build, isOpen || Boolean(this.#scene.pattern));
  }
}

const rulingLine = (text) => h("p.ruling", badge("rule", "paused"), " ", text);

/** With `isQuiet`, a turn that is plainly done has no badge for that. */
const turnBadges = (turn, isQuiet = false) => [
  !(isQuiet && turn.badges[0][1] === "done") && badges(turn),
  turn.replaced_by && badge(`replaced by turn ${turn.replaced_by}`),
  turn.trimmed && badge("trimmed"),
];

const childrenOf = ({ child, calls }) =>
  [child, ...(calls || []).map((call) => call.child)].filter(Boolean);
