// Controls made from a JSON schema. Each is { element, read, find }.
//
// `read()` gives JSON text, so that no number is rounded, or undefined if nothing was entered. It
// throws `Unfit` once it has said, beside the control, what is wrong. `find(path)` gives the
// innermost control on a path, whose `complain(text)` shows a problem that the server found.

const DEEPEST_FORM = 5;
const JSON_NUMBER = /^-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?$/;
const FORMAT_HINTS = { date: "2030-12-31", "date-time": "2030-12-31T18:00:00Z", time: "18:00:00" };

class Unfit extends Error {}

function resolved(schema, root) {
  const { $ref, ...rest } = schema === true ? {} : schema;
  return $ref ? { ...root.$defs?.[$ref.split("/").at(-1)], ...rest } : rest;
}

/** The alternatives in a schema, each followed to its definition. */
function optionsOf(schema, root = schema) {
  const { anyOf, oneOf, ...own } = resolved(schema, root);
  if (Array.isArray(own.type)) return own.type.map((type) => ({ ...own, type }));
  return (anyOf ?? oneOf)?.map((option) => resolved(option, root)) ?? [own];
}

/** The values that an alternative consists of, if it is only a few. */
const choicesOf = (option) =>
  option.enum ??
  ("const" in option ? [option.const] : { null: [null], boolean: [true, false] }[option.type]);

const choiceText = (value) =>
  new Map([
    [true, "Yes"],
    [false, "No"],
    [null, "None"],
  ]).get(value) ??
  ((typeof value === "string" && value) || pretty(value));

/** `place` has the schema's `root`, and this part's `label`, `value`, `depth` and `isRequired`. */
function controlFor(schema, place) {
  const whole = resolved(schema, place.root);
  const options = optionsOf(schema, place.root);
  const value = place.value === undefined ? whole.default : place.value;
  const here = { ...place, value, hint: whole.description };
  const given = options.filter((option) => option.type !== "null");
  if (options.every(choicesOf)) return choiceControl(options.flatMap(choicesOf), here);
  if (place.depth > DEEPEST_FORM) return jsonControl(here);
  if (given.length === 1 && options.length === 2 && !given[0].properties && !given[0].items) {
    const control = controlFor(given[0], { ...here, value: value ?? undefined, isRequired: false });
    const none = place.isRequired || value !== undefined ? "null" : undefined;
    return { ...control, read: () => control.read() ?? none };
  }
  if (options.length > 1) return unionControl(options, here);
  const [option] = options;
  if (option.type === "string") return textControl(option, here);
  if (["integer", "number"].includes(option.type)) return numberControl(option, here);
  if (option.properties) return objectControl(option, here);
  if (option.items && !option.prefixItems) return arrayControl(option, here);
  return jsonControl(here);
}

/** `input` under its label. `parse` makes JSON of what was entered, or calls `fail`. */
function labelled(input, { label, hint, isRequired }, parse, ...extras) {
  const problem = h("p.problem", { role: "alert" });
  const complain = (text) => {
    fill(problem, text);
    input.setAttribute("aria-invalid", Boolean(text));
    if (text) input.focus({ preventScroll: true });
  };
  const fail = (text) => {
    complain(text);
    throw new Unfit();
  };
  const read = () => {
    complain("");
    return parse(fail) ?? (isRequired ? fail("This is needed.") : undefined);
  };
  input.setAttribute("aria-label", visible(label));
  const title = h("span.title", label, !isRequired && h("span.facts", " optional"));
  const element = h(
    "div.control",
    h("label", title, input),
    problem,
    extras,
    hint && h("p.facts", hint),
  );
  const control = { element, read, complain, find: () => control };
  return control;
}

function choiceControl(choices, place) {
  const at = choices.findIndex((choice) => pretty(choice) === pretty(place.value));
  const options = choices.map((choice, i) => h("option", { value: i }, choiceText(choice)));
  const select = h("select", h("option", { value: "" }, "Choose…"), options);
  select.value = at < 0 ? (choices.length === 1 ? 0 : "") : at;
  return labelled(select, place, () =>
    select.value ? JSON.stringify(choices[select.value]) : null,
  );
}

function textControl({ format }, place) {
  const input = h("textarea.prose", { rows: 1, placeholder: FORMAT_HINTS[format] });
  input.value = place.value ?? "";
  const [shown, tick] = [input.value, h("input", { type: "checkbox" })];
  const onPurpose = h("label.tick", { hidden: "" }, tick, "Send it empty");
  const parse = (fail) => {
    // A text area turns CRLF into LF, which is no edit.
    if (place.value !== undefined && input.value === shown) return JSON.stringify(place.value);
    if (input.value.trim() || tick.checked) return JSON.stringify(input.value);
    if (!place.isRequired && !place.value) return null;
    onPurpose.hidden = false;
    return fail("Write something, or tick the box.");
  };
  return labelled(input, place, parse, onPurpose);
}

function numberControl({ type }, place) {
  const input = h("input", { inputmode: "decimal" });
  input.value = place.value === undefined ? "" : pretty(place.value);
  return labelled(input, place, (fail) => {
    const text = input.value
      .trim()
      .replace(/^\+/, "")
      .replace(/^(-?)\./, "$10.");
    if (!text) return null;
    if (type === "integer" && !/^-?(0|[1-9]\d*)$/.test(text))
      fail("Give a whole number, such as 42.");
    return JSON_NUMBER.test(text) ? text : fail("Give a number, such as 12.5.");
  });
}

function jsonControl(place) {
  const input = h("textarea", { rows: 2, placeholder: place.example ?? "JSON" });
  input.value = place.value === undefined ? "" : pretty(place.value);
  return labelled(input, place, (fail) => {
    try {
      return input.value.trim() ? (JSON.parse(input.value), input.value) : null;
    } catch {
      return fail('This is not JSON. Text needs its quotes, as in "Ada".');
    }
  });
}

/** The JSON of each control. All say what is wrong with them, and the first gets the focus. */
function readAll(controls) {
  let isFit = true;
  const texts = controls.toReversed().map((control) => {
    try {
      return control.read();
    } catch (error) {
      if (!(error instanceof Unfit)) throw error;
      isFit = false;
    }
  });
  if (!isFit) throw new Unfit();
  return texts.toReversed();
}

const groupOf = ({ label, depth }, ...content) =>
  depth ? h("fieldset.group", h("legend", label), content) : h("div.group", content);

function objectControl({ properties, required = [] }, place) {
  const controls = new Map();
  const given = Object.keys(place.value ?? {}).map((name) => [name, {}]);
  for (const [name, schema] of new Map([...given, ...Object.entries(properties)])) {
    const value = Object.hasOwn(place.value ?? {}, name) ? place.value[name] : undefined;
    const own = { label: name, value, depth: place.depth + 1, isRequired: required.includes(name) };
    controls.set(name, controlFor(schema, { root: place.root, ...own }));
  }
  const read = () => {
    const texts = readAll([...controls.values()]);
    const pairs = [...controls.keys()].map(
      (name, i) => texts[i] && `${JSON.stringify(name)}:${texts[i]}`,
    );
    return `{${pairs.filter(Boolean).join(",")}}`;
  };
  const element = groupOf(
    place,
    [...controls.values()].map((control) => control.element),
  );
  // A validator's path also names the member of a union, which has no control.
  const find = ([name, ...rest]) =>
    controls.get(name)?.find(rest) ?? (rest.length ? find(rest) : null);
  return { element, read, find };
}

function arrayControl({ items }, place) {
  const controls = [];
  const list = h("div.group");
  const add = (value) => {
    const own = { label: `${place.label} item`, value, depth: place.depth + 1, isRequired: true };
    const control = controlFor(items, { root: place.root, ...own });
    const remove = button("Remove", () => {
      controls.splice(controls.indexOf(control), 1);
      line.remove();
    });
    const line = list.appendChild(h("div.item", control.element, remove));
    controls.push(control);
  };
  for (const value of place.value ?? []) add(value);
  return {
    element: groupOf(
      place,
      list,
      h(
        "p",
        button(`Add to ${place.label}`, () => add()),
      ),
    ),
    read: () => `[${readAll(controls).join(",")}]`,
    find: ([index, ...rest]) => controls[index]?.find(rest),
  };
}

function unionControl(options, place) {
  const name = (option) =>
    choicesOf(option)?.map(choiceText).join(" or ") ?? option.title ?? option.type ?? "anything";
  const label = `Kind of ${place.depth ? place.label : place.label.toLowerCase()}`;
  const select = h("select", { "aria-label": label });
  fill(
    select,
    options.map((option, i) => h("option", { value: i }, name(option))),
  );
  const fitting = options.findIndex((option) => mayHold(option, place.value));
  const text = options.findIndex((option) => option.type === "string");
  select.value = Math.max(fitting < 0 ? text : fitting, 0);
  const holder = h("div");
  let chosen;
  select.onchange = () => {
    const value = Number(select.value) === fitting ? place.value : undefined;
    chosen = controlFor(options[select.value], { ...place, value });
    fill(holder, chosen.element);
  };
  select.onchange();
  const element = h("div.group", h("label", h("span.title", label), select), holder);
  return { element, read: () => chosen.read(), find: (path) => chosen.find(path) };
}

function mayHold(option, value) {
  if (value === undefined) return false;
  if (choicesOf(option)) return choicesOf(option).includes(value);
  if (Array.isArray(value)) return option.type === "array";
  if (typeof value === "number" || JSON.isRawJSON?.(value)) {
    return option.type === "number" || (option.type === "integer" && !pretty(value).includes("."));
  }
  if (value === null || option.type !== typeof value) return false;
  const fits = ([name, part]) =>
    !option.properties[name] || (choicesOf(option.properties[name])?.includes(part) ?? true);
  return (
    !option.properties ||
    (Object.entries(value).every(fits) && (option.required ?? []).every((name) => name in value))
  );
}
