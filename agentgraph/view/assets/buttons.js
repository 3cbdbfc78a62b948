// Buttons, and the one rule for all of them: a press counts only if it can have been aimed.
//
// A button is off until it has stood for a moment in one place, with one label. If it came to
// stand under the pointer, it stays off until the pointer moves, or for much longer. A press on a
// button that is off begins its wait again. The page is watched, so no code has to announce a change.

const SETTLING_MILLISECONDS = 600; // a double click takes up to 500
const UNDER_POINTER_MILLISECONDS = 3000;
const LOOK_MILLISECONDS = 100;
const SLACK_PIXELS = 6;

const button = (label, onclick, kind = "plain") =>
  h(`button.${kind}`, { type: "button", onclick }, label);

const areApart = (a, b) => Math.hypot(a.x - b.x, a.y - b.y) > SLACK_PIXELS;
const isWithin = ({ x, y }, box) =>
  x >= box.left && x <= box.right && y >= box.top && y <= box.bottom;

/** Where an element is laid out, however the page is scrolled. */
function laidOutAt(element) {
  const place = { x: 0, y: 0 };
  for (let part = element; part; part = part.offsetParent) {
    place.x += part.offsetLeft;
    place.y += part.offsetTop;
  }
  return place;
}

class ButtonGuard {
  /** By button: its `label`, `box` and `place`, `since` when, and the pointer that it came `under`. */
  #stands = new WeakMap();
  #pointer = null;
  #pressedTooSoon = null;

  constructor() {
    const on = (type, listener) => addEventListener(type, listener, { capture: true });
    const changes = { subtree: true, childList: true, characterData: true };
    const attributeFilter = ["class", "style", "hidden", "open", "disabled"];
    new MutationObserver(() => this.#look(true)).observe(document, { ...changes, attributeFilter });
    setInterval(() => this.#look(), LOOK_MILLISECONDS);
    for (const type of ["scroll", "visibilitychange"]) on(type, () => this.#look());
    for (const type of ["pointerover", "pointermove"]) on(type, (event) => this.#follow(event));
    on("pointerdown", (event) => {
      this.#follow(event);
      this.#pressedTooSoon = this.#refused(event);
    });
    on("click", (event) => {
      const began = event.detail > 0 && this.#pressedTooSoon?.contains(event.target);
      if (!(this.#refused(event) || began)) return;
      event.preventDefault();
      event.stopImmediatePropagation();
    });
    on("keydown", (event) => {
      const isPress = ["Enter", " "].includes(event.key) && event.target.matches("button");
      if (isPress && event.repeat) event.preventDefault();
    });
  }

  #follow({ clientX: x, clientY: y, pointerType, target }) {
    const isFirst = this.#pointer === null;
    this.#pointer = { x, y, isMouse: pointerType === "mouse" };
    // A page that has just loaded learns only now where the pointer was.
    const off = isFirst && target.closest?.("button[aria-disabled]");
    if (off) this.#stands.get(off).under = this.#pointer;
  }

  /** The button that this press is on, if it is off. */
  #refused({ target, timeStamp }) {
    const element = target.closest?.("button");
    if (!element) return null;
    this.#look();
    const stand = this.#stands.get(element);
    if (this.#isLive(stand, timeStamp)) return null;
    stand.since = performance.now();
    return element;
  }

  #isLive({ since, under }, now) {
    return now - since >= (under ? UNDER_POINTER_MILLISECONDS : SETTLING_MILLISECONDS);
  }

  /** Scrolling moves a button only if the page has changed with it. Otherwise the reader did it. */
  #look(hasPageChanged = false) {
    const pointer = this.#pointer;
    for (const element of document.querySelectorAll("button")) {
      const isUsable = !document.hidden && element.checkVisibility() && element.matches(":enabled");
      const label = isUsable && element.textContent;
      const [box, place] = [element.getBoundingClientRect(), laidOutAt(element)];
      let stand = this.#stands.get(element);
      const hasMoved =
        stand && areApart(stand.box, box) && (hasPageChanged || areApart(stand.place, place));
      if (hasMoved || label !== stand?.label) {
        stand = { label, since: Infinity, under: pointer && isWithin(pointer, box) && pointer };
        this.#stands.set(element, stand);
        requestAnimationFrame(() => (stand.since = performance.now())); // once it can be seen
      }
      Object.assign(stand, { box, place });
      // A finger never comes down on quite the same spot.
      if (
        stand.under &&
        (pointer.isMouse ? areApart(stand.under, pointer) : !isWithin(pointer, box))
      )
        stand.under = null;
      const off = this.#isLive(stand, performance.now()) ? null : "true";
      if (element.ariaDisabled !== off) element.ariaDisabled = off;
    }
  }
}

new ButtonGuard();
