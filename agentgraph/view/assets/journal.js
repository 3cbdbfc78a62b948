// Reading a run's document: patches are applied here, when a state or a request is wanted.

/** Parse JSON. Whole numbers too long for a float, such as ids, keep their digits where the browser can. */
function parseJson(text) {
  if (!JSON.rawJSON || !/[:,[]-?\d{16}/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, { source }) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(source) : value,
  );
}

/** A copy whose objects have no prototype, so that a key such as __proto__ is only a key. */
function clone(value) {
  if (value === null || typeof value !== "object" || JSON.isRawJSON?.(value)) return value;
  if (Array.isArray(value)) return value.map(clone);
  const copy = Object.create(null);
  for (const [key, item] of Object.entries(value)) copy[key] = clone(item);
  return copy;
}

/** The twin of `apply` in agentgraph/state/patch.py. */
function applyPatch(document, patch = []) {
  const root = [document];
  for (const { op, path, value, start, stop } of patch) {
    let [parent, key] = [root, 0];
    for (const part of path) [parent, key] = [parent[key], part];
    const old = parent[key];
    if (op === "set") parent[key] = clone(value);
    else if (op === "splice")
      parent[key] = old.slice(0, start).concat(clone(value), old.slice(stop));
    else if (op === "append" && typeof old === "string") parent[key] += value;
    else if (op === "append") for (const item of clone(value)) old.push(item);
    else if (Array.isArray(parent)) parent.splice(key, 1);
    else delete parent[key];
  }
  return root[0];
}

/** The state that a track's step was given. */
function stateBefore(track, index) {
  let state = applyPatch(null, track.prologues[0]);
  for (let i = 0; i < index; i++) {
    state = applyPatch(applyPatch(state, track.steps[i].patch), track.prologues[i + 1]);
  }
  return state;
}

/** What an effect was called with. */
function argumentsOf(run, effect) {
  const chain = [run.arguments[effect.arguments]];
  while ("after" in chain.at(-1)) chain.push(run.arguments[chain.at(-1).after]);
  return chain.reduceRight((value, link) => applyPatch(value, link.patch), null);
}

/** A run, or null, with a newer document laid over it. One that has a `since` holds only what is new. */
function merged(run, newer) {
  const extended = (items = [], tail) => tail && items.slice(0, tail.from).concat(tail.items);
  for (const [scope, track] of Object.entries(newer.tracks)) {
    const before = (newer.since && run.tracks[scope]) || {};
    const steps = track.steps.map(({ way, ...step }) => Object.assign(step, newer.ways[way]));
    track.steps = extended(before.steps, { from: track.from, items: steps });
    track.talk = extended(before.talk, track.talk);
    track.rounds = extended(before.rounds, track.rounds);
    track.prologues = { ...before.prologues, ...track.prologues };
  }
  if (!newer.since) return newer;
  return {
    ...newer,
    tracks: Object.assign(run.tracks, newer.tracks),
    arguments: Object.assign(run.arguments, newer.arguments),
  };
}

const rowId = (scope, index) => (scope ? `${scope}.${index}` : `${index}`);

/** Every step in order, each followed by those of its children. `id` is what a link names. */
function rowsOf(run) {
  const rows = [];
  const add = (scope, parent) => {
    const track = run.tracks[scope];
    const depth = parent ? parent.depth + 1 : 0;
    track.steps.forEach((step, index) => {
      const row = { id: rowId(scope, index), index, step, track, parent, depth };
      rows.push(row);
      for (const child of step.children ?? []) add(child, row);
    });
  };
  add(0, null);
  return rows;
}

const modelCalls = (step) => step.effects?.filter((effect) => effect.kind === "model") ?? [];
