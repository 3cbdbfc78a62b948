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

/** A run with a newer document laid over it. One that has a `since` holds only what is new. */
function merged(run, newer) {
  if (!newer.since) return newer;
  for (const [scope, track] of Object.entries(newer.tracks)) {
    const before = run.tracks[scope];
    if (!before) continue;
    track.steps = before.steps.slice(0, track.from).concat(track.steps);
    track.prologues = { ...before.prologues, ...track.prologues };
  }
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

/** How long an effect's tries took together, as far as they have ended. */
const effectSeconds = ({ tries }) =>
  tries.reduce((sum, [start, end]) => sum + (end ?? start) - start, 0);

/** The word for what went wrong in a step that finished, if anything did. */
function troubleIn(run, step) {
  const effects = step.effects ?? [];
  if (step.error) return "error";
  if (effects.some((effect) => effect.doubt)) return "in doubt";
  const erred = effects.find(({ status, errors }) => errors.length && status !== "done");
  if (erred) return erred.status;
  if (step.refusals || effects.some((effect) => effect.unusable)) return "rejected";
  const child = step.children?.map((scope) => run.tracks[scope].status).find((s) => s !== "done" && s !== "lost the race");
  if (child) return child;
  if (step.failures || effects.some((effect) => effect.errors.length)) return "retried";
  return null;
}
