// Building elements. Every string becomes a text node, so nothing from a run is ever markup.

const CONTROL = /(?![\n\t])[\p{Cc}\p{Bidi_Control}\p{Zl}\p{Zp}]/gu;
const LONGEST_TEXT = 6000;
const ITEMS_AT_ONCE = 50;

const number = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const pretty = (value) => JSON.stringify(value, null, 2);
const localTime = (seconds) =>
  new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "long" });

/** `text` with control characters and direction marks written out. */
function visible(text) {
  return String(text).replace(CONTROL, (character) => {
    const code = character.codePointAt(0).toString(16);
    return code.length > 2 ? `\\u${code.padStart(4, "0")}` : `\\x${code.padStart(2, "0")}`;
  });
}

/** An element, as in h("a.step", { href, onclick }, "text", [more]). Falsy children are left out. */
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[name] = value;
    else if (value !== undefined) element.setAttribute(name, visible(value));
  }
  return fill(element, children);
}

/** Replace what is in `element`. */
function fill(element, ...children) {
  const kept = children.flat(Infinity).filter(Boolean);
  element.replaceChildren(...kept.map((child) => (child instanceof Node ? child : visible(child))));
  return element;
}

const badge = (text, tone = text) => h("span.badge", { "data-tone": tone }, text);
const badges = (run) => run.badges.map((pair) => [badge(...pair), " "]);
const field = (name, ...content) => h("div.field", h("span.name", name), h("div", content));

function card(kind, title, facts, ...body) {
  const head = h("header", h("span.kind", kind), h("b", title), h("span.facts", facts));
  return h("article.card", { "data-kind": kind.toLowerCase() }, head, body);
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

/** The whole text of each block that is cut short. */
const wholeTexts = new WeakMap();

/** Text as it was written, with a button for the rest if it is long. */
function textBlock(text, selector = "p.text") {
  if (text.length <= LONGEST_TEXT) return h(selector, text);
  const more = button(
    `Show all ${counted(text.length, "character")}`,
    () => fill(block, text),
    "rest",
  );
  const block = h(selector, `${text.slice(0, LONGEST_TEXT)}… `, more);
  wholeTexts.set(block, text);
  return block;
}

const jsonBlock = (value) => textBlock(pretty(value), "pre");

/** JSON on one line if that is short, and indented if not. */
function valueBlock(value) {
  const line = pretty(value).replace(/\n */g, " ");
  return line.length <= 60 ? h("pre", line) : jsonBlock(value);
}

/** A section whose content is built when it is first opened. */
function disclosure(summary, build, isOpen = false) {
  const details = h("details", h("summary", summary));
  const add = () => details.append(h("div.inside", build()));
  details.open = isOpen;
  if (isOpen) add();
  else details.addEventListener("toggle", add, { once: true });
  return details;
}

/** The first of many items, with a button for more. */
function paged(items, build, start = 0) {
  const end = start + ITEMS_AT_ONCE;
  const built = items.slice(start, end).map((item) => build(item));
  if (end >= items.length) return built;
  const more = button(`Show more (${items.length - end} left)`, () =>
    more.replaceWith(...paged(items, build, end).flat(Infinity).filter(Boolean)),
  );
  return [...built, more];
}

/** What `use` gives, or undefined if the browser refuses it storage, as in a notebook's frame. */
function ifAllowed(use) {
  try {
    return use();
  } catch {
    return undefined;
  }
}

/** Switches between light and dark, and remembers. Until it is used, the system decides. */
function themeButton() {
  const root = document.documentElement;
  // A file has no cookies, and the server has a new port, and so new storage, at each start.
  const kept = ifAllowed(
    () =>
      document.cookie.match(/\bagentgraph-theme=(\w+)/)?.[1] ?? localStorage["agentgraph-theme"],
  );
  if (kept) root.dataset.theme = kept;
  return button("Theme", () => {
    const theme = getComputedStyle(root).colorScheme === "dark" ? "light" : "dark";
    root.dataset.theme = theme;
    ifAllowed(() => {
      document.cookie = `agentgraph-theme=${theme}; max-age=31536000; samesite=strict`;
      localStorage["agentgraph-theme"] = theme;
    });
  });
}
