// Finding text in a run, and marking it on the page.

const AROUND_A_MATCH = 40;
const MOST_MARKS = 500;
const passagesOfSteps = new WeakMap();

const ACCENTS = /[\u0300-\u036f]/gu;
const STROKED = { ø: "o", ł: "l", đ: "d", ħ: "h", ı: "i", "’": "'" };
const plainLetter = (letter) =>
  STROKED[letter.toLowerCase()] ??
  letter.toLowerCase().normalize("NFD").replace(ACCENTS, "").normalize();
/** The Latin, Greek and Cyrillic letters, by what each is without its accents. */
const SPELLINGS = Map.groupBy(
  Array.from({ length: 0x2020 }, (_, code) => String.fromCodePoint(code)),
  plainLetter,
);

/** For each letter of `text`, a pattern that finds it with or without accents. */
function letterPatterns(text) {
  const escaped = (letter) => `\\u{${letter.codePointAt(0).toString(16)}}`;
  return [...text.normalize().replace(ACCENTS, "")].map((letter) => {
    const spellings = SPELLINGS.get(plainLetter(letter)) ?? [letter];
    return `[${spellings.map(escaped).join("")}]${ACCENTS.source}*`;
  });
}

/** Finds `text` in any letter case, with or without accents. */
function patternFor(text) {
  const letters = letterPatterns(text);
  const { length } = letters;
  return length ? Object.assign(new RegExp(letters.join(""), "iu"), { length }) : null;
}

const verdictText = (verdict, by) => (by ? `${verdict} by ${by}` : verdict);
/** The word on an effect's badge. One that is plainly done has its time instead. */
const badgeText = (effect) => effect && !effect.time && effect.status;

/** The texts and numbers in a value, as one text. */
function textOf(value) {
  const words = [];
  const collect = (part) => {
    if (JSON.isRawJSON?.(part)) words.push(part.rawJSON);
    else if (isMessage(part)) collect([part.text, part.reasoning, part.tool_calls.map(callText)]);
    else if (part !== null && typeof part === "object") Object.values(part).forEach(collect);
    else if (typeof part === "number" || (part && typeof part === "string")) words.push(part);
  };
  collect(value);
  return words.filter((word) => !/^data:[^,]*;base64,/.test(word)).join("\n");
}

/** What an entry of a conversation can be found by. */
const entryText = ({ message, prompt, cue, ruling, ending, calls = [] }) => [
  [message?.text, message?.reasoning, prompt, cue, ruling, ending],
  calls.map((call) => [callText(call), call.rulings, call.edited, call.result?.text]),
  calls.map((call) => [verdictText(call.approval, call.by), call.status, badgeText(call.effect)]),
];

const turnText = ({ tracks = {} }) =>
  Object.keys(tracks).map((scope) => talkOf({ tracks }, scope).map(entryText));

const failureText = ({ text, frames = [], members = [], cause }) => [
  text,
  frames.map((frame) => [frame.function, frame.file, frame.code]),
  members.map(failureText),
  cause && failureText(cause),
];

/** All that a step can be found by, as [where, text]. `turns` are those of the run's conversation. */
function passagesOf(run, { step, track, index, parent }, turns) {
  const changed = (patch = []) => patch.map(({ path, value }) => [path, value]);
  const passages = [["Name", [step.node, step.edge, track.key, step.races]]];
  if (index === 0) {
    const state = stateBefore(track, 0);
    const { messages, first, workspace } = state;
    const hasTurns = !parent && turns.some((turn) => turn.tracks);
    const earlier = track.tools && (hasTurns ? turns.map(turnText) : messages.slice(0, first));
    passages.push(["Input", track.tools ? [messages.slice(first), workspace] : state]);
    passages.push(["Earlier turns", earlier]);
  }
  for (const effect of step.effects ?? []) {
    // Only what is new in it, since a model's request repeats the whole conversation.
    const given = run.arguments[effect.arguments].patch.map((change) => change.value);
    const isModel = effect.kind === "model";
    passages.push(["Call", [effect.key, effect.name !== effect.key && effect.name, effect.model]]);
    passages.push([isModel ? "Prompt" : "Arguments", given]);
    passages.push(isModel ? ["Reply", effect.result?.message] : ["Result", effect.result]);
    passages.push(["Error", effect.errors?.map(failureText)]);
  }
  const errors = [step.error, ...(step.failures ?? [])].filter(Boolean);
  passages.push(["Error", errors.map(failureText)], ["Rejected", step.refusals]);
  passages.push(["Question", step.questions?.map((q) => [q.prompt, q.about, q.answer])]);
  const verdicts = step.questions?.map(({ status, by }) => verdictText(status, by));
  passages.push(["Status", [step.badge, step.effects?.map(badgeText), verdicts]]);
  passages.push(["Change", changed(step.patch)]);
  return passages.map(([where, value]) => [where, textOf(value)]).filter(([, text]) => text);
}

/** The passages of a step that `pattern` is found in. */
function matchesIn(run, row, turns, pattern) {
  const isKept = row.index > 0 || row.parent; // the first has `turns`, which come later
  const passages = (isKept && passagesOfSteps.get(row.step)) || passagesOf(run, row, turns);
  passagesOfSteps.set(row.step, passages);
  return passages.filter(([, text]) => pattern.test(text));
}

/** The first match in `text`, with a few words on either side. */
function snippet(text, pattern, before = AROUND_A_MATCH) {
  const { index, 0: found } = pattern.exec(text);
  const [start, end] = [Math.max(index - before, 0), index + found.length + 2 * AROUND_A_MATCH];
  const part = text.slice(start, end).replaceAll("\n", " ");
  return `${start ? "…" : ""}${part}${end < text.length ? "…" : ""}`;
}

/** Marks what a search finds inside an element, also in whatever is added to it later. */
class Marker {
  #root;
  #pattern = null;
  #observer = new MutationObserver(() => this.#mark());

  constructor(root) {
    this.#root = root;
  }

  set(pattern) {
    this.#pattern = pattern;
    this.#observer.disconnect();
    for (const mark of this.#root.querySelectorAll("mark")) mark.replaceWith(mark.textContent);
    this.#root.normalize();
    if (!pattern) return;
    this.#observer.observe(this.#root, { childList: true, subtree: true });
    this.#mark();
  }

  #mark() {
    for (const more of this.#root.querySelectorAll("button.rest")) {
      const rest = wholeTexts.get(more.parentElement).slice(LONGEST_TEXT - this.#pattern.length);
      if (this.#pattern.test(rest)) more.onclick();
    }
    const texts = document.createTreeWalker(this.#root, NodeFilter.SHOW_TEXT);
    for (let marks = 0, text; marks < MOST_MARKS && (text = texts.nextNode());) {
      const match = this.#pattern.exec(text.data);
      if (!match || text.parentElement.closest(UNMARKED)) continue;
      const found = text.splitText(match.index);
      found.splitText(match[0].length);
      const mark = h("mark");
      found.replaceWith(mark);
      mark.append(found);
      texts.currentNode = found;
      marks++;
    }
    this.#observer.takeRecords();
  }
}

const UNMARKED = "mark, svg, textarea, select, button, h3, .name, .toolbar, header.run";
