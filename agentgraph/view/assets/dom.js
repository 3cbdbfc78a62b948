// Building elements. Every string becomes a text node, so nothing from a run is ever markup.

const CONTROL = /(?![\n\t])[\p{Cc}\p{Bidi_Control}\p{Zl}\p{Zp}]/gu;
const LONGEST_TEXT = 6000;
const ITEMS_AT_ONCE = 50;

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

const button = (label, onclick, kind = "plain") =>
  h(`button.${kind}`, { type: "button", onclick }, label);
const badge = (text, tone = text) => h("span.badge", { "data-tone": tone }, text);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const pretty = (value) => JSON.stringify(value, null, 2);
const localTime = (seconds) =>
  new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

/** Text as it was written, with a button for the rest if it is long. */
function textBlock(text, selector = "p.text") {
  if (text.length <= LONGEST_TEXT) return h(selector, text);
  const more = button(`Show all ${counted(text.length, "character")}`, () => fill(block, text));
  const block = h(selector, `${text.slice(0, LONGEST_TEXT)}… `, more);
  return block;
}

const jsonBlock = (value) => textBlock(pretty(value), "pre");

/** A closed section whose content is built when it is first opened. */
function disclosure(summary, build) {
  const details = h("details", h("summary", summary));
  details.addEventListener("toggle", () => details.append(h("div.inside", build())), {
    once: true,
  });
  return details;
}

/** The first of many items, with a button for more. */
function paged(items, build, start = 0) {
  const end = start + ITEMS_AT_ONCE;
  const built = items.slice(start, end).map(build);
  if (end >= items.length) return built;
  const more = button(`Show more (${items.length - end} left)`, () =>
    more.replaceWith(...paged(items, build, end)),
  );
  return [...built, more];
}

/** Switches between light and dark. Until it is used, the system decides. */
function themeButton() {
  const root = document.documentElement;
  return button("Theme", () => {
    const isDark = getComputedStyle(root).colorScheme === "dark";
    root.dataset.theme = isDark ? "light" : "dark";
  });
}
