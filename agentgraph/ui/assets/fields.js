// Controls made from a JSON schema. Each is { element, read, find, complain }.
//
// `read()` gives JSON text, so that no number is rounded, or undefined if nothing was entered. It
// throws `Unfit` once every part has said, beside itself, what is wrong. `find(path)` gives the
// innermost control on a path, whose `complain(text)` shows a problem that the server found.
//
// A control keeps what is entered in its `draft`, a plain object from which it can be made again.

const DEEPEST_FORM = 5;
const JSON_NUMBER = /^-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?$/;
// What Python reads in another way in a pattern, as it does all that is beyond ASCII.
const PYTHONS_OWN = /\(\?[^:]|\\[AZzp]|\[\^?\]|\{,|[*+?}]\+|\[:/;
const FORMATS = {
  date: ["a date", "2030-12-31", /^\d{4}-\d\d-\d\d([T ].+)?$/i],
  "date-time": ["a date and time", "2030-12-31T18:00:00Z", /^\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?$/i],
  time: ["a time", "18:00:00", /^([01]\d|2[0-3]):[0-5]\d/],
  uuid: ["a UUID", "123e4567-e89b-12d3-a456-426614174000", /^(urn:uuid:|\{)?(-?[\da-f]){32}\}?$/i],
};
const TYPE_NAMES = {
  string: "Text",
  integer: "A whole number",
  number: "A number",
  array: "A list",
  object: "Fields",
};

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

const partOf = (draft, name) => (draft[`.${name}`] ??= {});
const dropPartOf = (draft, name) => delete draft[`.${name}`];

/** `input`, with what its draft has or else `first`. */
function drafted(input, draft, first = "") {
  const property = input.type === "checkbox" ? "checked" : "value";
  input[property] = draft.entered ?? first;
  input.addEventListener("input", () => (draft.entered = input[property]));
  return input;
}

/** `place` has the schema's `root`, and this part's `label`, `value`, `draft`, `depth` and `isRequired`. */
function controlFor(schema, place) {
  const whole = resolved(schema, place.root);
  const value = place.value === undefined ? whole.default : place.value;
  const here = { ...place, value, hint: whole.description ?? place.hint };
  const control = bareControl(optionsOf(schema, place.root), here);
  if (place.isRequired || value !== undefined) return control;
  // A default that a factory makes is in no schema, and holds only if the field is left out.
  control.element.addEventListener("input", () => (place.draft.isTouched = true));
  return { ...control, read: () => (place.draft.isTouched ? control.read() : undefined) };
}

function bareControl(options, place) {
  const given = options.filter((option) => option.type !== "null");
  if (options.every(choicesOf)) return choiceControl(options.flatMap(choicesOf), place);
  if (place.depth > DEEPEST_FORM) return jsonControl(place);
  if (given.length === 1 && options.length === 2 && !given[0].properties && !given[0].items) {
    const value = place.value ?? undefined;
    const control = bareControl(given, { ...place, value, isRequired: false, mayBeNone: true });
    return { ...control, read: () => control.read() ?? "null" };
  }
  if (options.length > 1) return unionControl(options, place);
  const [option] = options;
  if (option.type === "string") return textControl(option, place);
  if (["integer", "number"].includes(option.type)) return numberControl(option, place);
  if (option.properties) return objectControl(option, place);
  if (option.items && !option.prefixItems) return arrayControl(option, place);
  return jsonControl(place);
}

const titleOf = ({ label, isRequired }) => [label, !isRequired && h("span.facts", " optional")];

/** `input` under its label. `parse` makes JSON of what was entered, or calls `fail`. */
function labelled(input, place, parse, ...extras) {
  const problem = h("p.problem", { role: "alert" });
  const complain = (text) => {
    fill(problem, text);
    input.setAttribute("aria-invalid", Boolean(text));
  };
  const fail = (text) => {
    complain(text);
    throw new Unfit();
  };
  const read = () => {
    complain("");
    return parse(fail) ?? (place.isRequired ? fail("This is needed.") : undefined);
  };
  input.setAttribute("aria-label", visible(place.label));
  const element = h(
    "div.control",
    h("label", h("span.title", titleOf(place)), input),
    problem,
    extras,
    place.hint && h("p.facts", place.hint),
  );
  const control = { element, read, complain, find: () => control };
  return control;
}

/** The first of a schema's limits that a number, or a count of `noun`, is outside of. */
function outOfBounds(size, { least, most, above, below }, noun) {
  const [, words, limit] =
    [
      [size < least, "at least", least],
      [size > most, "at most", most],
      [size <= above, "more than", above],
      [size >= below, "less than", below],
    ].find(([isOutside]) => isOutside) ?? [];
  return words && `Give ${words} ${noun ? counted(limit, noun) : limit}.`;
}

function choiceControl(choices, place) {
  const at = choices.findIndex((choice) => pretty(choice) === pretty(place.value));
  const options = choices.map((choice, i) => h("option", { value: i }, choiceText(choice)));
  const select = h("select", h("option", { value: "" }, "Choose…"), options);
  drafted(select, place.draft, at < 0 ? (choices.length === 1 ? 0 : "") : at);
  const control = labelled(select, place, () =>
    select.value ? JSON.stringify(choices[select.value]) : null,
  );
  control.element.hidden = place.depth > 0 && choices.length === 1 && place.isRequired;
  return control;
}

/** What is plainly wrong with a text. The server has the last word. */
function textProblem(text, { format, pattern, minLength: least, maxLength: most }) {
  const [name, example, shape] = FORMATS[format] ?? [];
  const day = format?.startsWith("date") && text.slice(0, 10);
  if (shape && (!shape.test(text) || (day && !new Date(day).toJSON()?.startsWith(day))))
    return `Give ${name}, such as ${example}.`;
  const isAlike = pattern && /^[ -~]*$/.test(text + pattern) && !PYTHONS_OWN.test(pattern);
  if (isAlike && !new RegExp(pattern).test(text)) return `It has to match ${pattern}`;
  return outOfBounds([...text].length, { least, most }, "character");
}

function textControl(schema, place) {
  const draft = schema.format === "password" ? {} : place.draft; // a secret is not kept
  const placeholder = FORMATS[schema.format]?.[1];
  const input = h("textarea.prose", { rows: 1, placeholder });
  const shown = (place.value ?? "").replace(/\r\n?/g, "\n"); // as a text area has it
  drafted(input, draft, shown);
  const tick = drafted(h("input", { type: "checkbox" }), partOf(draft, "empty"), false);
  const onPurpose = h(
    "label.tick",
    tick,
    `Send it empty${place.mayBeNone ? ", and not None" : ""}`,
  );
  const offer = () =>
    (onPurpose.hidden = !(place.mayBeNone && draft.entered === "" && !placeholder));
  input.addEventListener("input", offer);
  if (!tick.checked) offer();
  const parse = (fail) => {
    if (place.value !== undefined && input.value === shown) return JSON.stringify(place.value);
    const text = placeholder ? input.value.trim() : input.value;
    if (text.trim() || (tick.checked && !onPurpose.hidden)) {
      const problem = textProblem(text, schema);
      return problem ? fail(problem) : JSON.stringify(text);
    }
    if (place.mayBeNone || placeholder || (!place.isRequired && !place.value)) return null;
    onPurpose.hidden = false;
    return fail("Write something, or tick the box.");
  };
  return labelled(input, place, parse, onPurpose);
}

function numberControl(schema, place) {
  const {
    minimum: least,
    maximum: most,
    exclusiveMinimum: above,
    exclusiveMaximum: below,
  } = schema;
  const first = place.value === undefined ? "" : pretty(place.value);
  const input = drafted(h("input", { inputmode: "decimal" }), place.draft, first);
  return labelled(input, place, (fail) => {
    const text = input.value
      .trim()
      .replace(/^\+|(?<=\d)\.$/g, "")
      .replace(/^(-?)0*(?=\d)/, "$1")
      .replace(/^(-?)\./, "$10.");
    if (!text) return null;
    if (schema.type === "integer" && !/^-?\d+$/.test(text))
      fail("Give a whole number, such as 42.");
    if (!JSON_NUMBER.test(text)) fail("Give a number, such as 12.5.");
    const times = text / schema.multipleOf;
    if (times < 1e9 && Math.abs(times - Math.round(times)) > 1e-6)
      fail(`Give a multiple of ${schema.multipleOf}.`);
    const isExact = [least, most, above, below].every((limit) => !JSON.isRawJSON?.(limit));
    const problem = isExact && outOfBounds(Number(text), { least, most, above, below });
    return problem ? fail(problem) : text;
  });
}

function jsonControl(place) {
  const input = h("textarea", { rows: 2, placeholder: place.example ?? "JSON" });
  drafted(input, place.draft, place.value === undefined ? "" : pretty(place.value));
  return labelled(input, place, (fail) => {
    try {
      return input.value.trim() ? (JSON.parse(input.value), input.value) : null;
    } catch {
      return fail('This is not JSON. Text needs its quotes, as in "Ada".');
    }
  });
}

/**
 * Several controls as one, with room at the top for a problem with the whole. `join` makes JSON of
 * theirs, in which one that is unfit is null, and `problemWith` judges that list.
 */
function grouped(place, content, { parts, join, problemWith, find }) {
  const problem = h("p.problem", { role: "alert" });
  const hasHiddenDefault = !place.isRequired && place.value === undefined;
  const note = hasHiddenDefault && h("span.facts", ": left as it is, it keeps its default");
  const element = place.depth
    ? h("fieldset.group", { tabindex: -1 }, h("legend", titleOf(place), note), problem, content)
    : h("div.group", { tabindex: -1 }, problem, content);
  const complain = (text) => {
    fill(problem, text);
    element.setAttribute("aria-invalid", Boolean(text));
  };
  const read = () => {
    const texts = parts().map((part) => {
      try {
        return part.read();
      } catch (error) {
        if (error instanceof Unfit) return null;
        throw error;
      }
    });
    complain(problemWith?.(texts));
    if (problem.textContent || texts.includes(null)) throw new Unfit();
    return join(texts);
  };
  const control = { element, read, complain, find: (path) => find(path) ?? control };
  return control;
}

function objectControl({ properties, required = [] }, place) {
  const controls = new Map();
  const given = Object.keys(place.value ?? {}).map((name) => [name, {}]);
  for (const [name, schema] of new Map([...given, ...Object.entries(properties)])) {
    const value = Object.hasOwn(place.value ?? {}, name) ? place.value[name] : undefined;
    const own = { label: name, value, depth: place.depth + 1, isRequired: required.includes(name) };
    controls.set(
      name,
      controlFor(schema, { root: place.root, draft: partOf(place.draft, name), ...own }),
    );
  }
  const [names, parts] = [[...controls.keys()], [...controls.values()]];
  const pair = (text, i) => (text ? [`${JSON.stringify(names[i])}:${text}`] : []);
  // A validator's path also names the member of a union, which has no control.
  const find = ([name, ...rest]) =>
    controls.get(name)?.find(rest) ?? (rest.length ? find(rest) : null);
  return grouped(
    place,
    parts.map((part) => part.element),
    { parts: () => parts, join: (texts) => `{${texts.flatMap(pair).join(",")}}`, find },
  );
}

function arrayControl({ items, minItems: least, maxItems: most, uniqueItems }, place) {
  const controls = [];
  const list = h("div.group");
  // An item's draft says `from` which of the first values it began.
  const drafts = (place.draft.items ??= (place.value ?? []).map((_, from) => ({ from })));
  const tell = () => list.dispatchEvent(new Event("input", { bubbles: true }));
  const show = (draft) => {
    const own = {
      label: `${place.label} item`,
      value: place.value?.[draft.from],
      isRequired: true,
    };
    const control = controlFor(items, { root: place.root, draft, depth: place.depth + 1, ...own });
    const remove = button("Remove", () => {
      const at = controls.indexOf(control);
      for (const each of [controls, drafts]) each.splice(at, 1);
      line.remove();
      tell();
    });
    const line = list.appendChild(h("div.item", control.element, remove));
    controls.push(control);
    return line;
  };
  drafts.forEach(show);
  const add = button(`Add to ${place.label}`, () => {
    drafts.push({});
    show(drafts.at(-1))
      .querySelector(":not([hidden]) > label > :is(input, textarea, select)")
      ?.focus();
    tell();
  });
  const hasTwins = (texts) => texts.some((text, i) => text && texts.indexOf(text) < i);
  return grouped(place, [list, h("p", add), place.hint && h("p.facts", place.hint)], {
    parts: () => controls,
    join: (texts) => `[${texts.join(",")}]`,
    problemWith: (texts) =>
      outOfBounds(texts.length, { least, most }, "item") ??
      (uniqueItems && hasTwins(texts) && "No two items may be the same."),
    find: ([index, ...rest]) => controls[index]?.find(rest),
  });
}

/** An alternative in plain words, such as "Bank transfer" for the class BankTransfer. */
function optionName(option) {
  if (choicesOf(option)) return choicesOf(option).map(choiceText).join(" or ");
  const words = option.title?.replace(
    /(?<=[a-z])[A-Z](?=[a-z])/g,
    (first) => ` ${first.toLowerCase()}`,
  );
  return (
    words ?? FORMATS[option.format]?.[0].replace("a", "A") ?? TYPE_NAMES[option.type] ?? "JSON"
  );
}

function unionControl(options, place) {
  const label = `Kind of ${place.depth ? place.label : place.label.toLowerCase()}`;
  const names = options.map((option, i) => h("option", { value: i }, optionName(option)));
  const fitting = options.findIndex((option) => mayHold(option, place.value));
  const text = options.findIndex((option) => option.type === "string");
  const select = h("select", { "aria-label": label }, names);
  drafted(select, place.draft, Math.max(fitting < 0 ? text : fitting, 0));
  const holder = h("div");
  let chosen;
  select.onchange = () => {
    const value = Number(select.value) === fitting ? place.value : undefined;
    const draft = partOf(place.draft, select.value);
    const isRequired = place.isRequired || Boolean(choicesOf(options[select.value]));
    chosen = bareControl([options[select.value]], { ...place, value, draft, isRequired });
    fill(holder, chosen.element);
  };
  select.onchange();
  return {
    element: h("div.group", h("label", h("span.title", label), select), holder),
    read: () => chosen.read(),
    complain: (text) => chosen.complain(text),
    find: (path) => chosen.find(path),
  };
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
