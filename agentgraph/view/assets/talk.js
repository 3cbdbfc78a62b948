// What was said in a run, as data: each message with its step, and each call with its result.

/**
 * The entries of a track, in order. One has a `message`, with `calls` if it made any; or it is a
 * `prompt`, a `heading`, or the `child` that a graph's step called. `id` is that of its step.
 */
function talkOf(run, scope, past = []) {
  return run.tracks[scope].tools ? agentsTalk(run, scope, past) : graphsTalk(run, scope);
}

function graphsTalk(run, scope) {
  return run.tracks[scope].steps.flatMap((step, index) => {
    const id = rowId(scope, index);
    const asked = modelCalls(step).flatMap((effect) => {
      const { messages } = argumentsOf(run, effect).request;
      const since = messages.findLastIndex((message) => message?.role === "assistant") + 1;
      const said = messages.slice(since).map((message) => ({ id, message }));
      const message = effect.result?.message;
      const calls = isMessage(message) && message.tool_calls.map((call) => ({ ...call }));
      return [...said, { id, message, effect, calls, speaker: step.node }];
    });
    const children = step.children?.filter((child) => hasTalk(run, child)) ?? [];
    return [
      ...asked.filter((e) => isMessage(e.message)),
      ...children.map((child) => ({ id, child })),
    ];
  });
}

const hasTalk = (run, scope) =>
  run.tracks[scope].tools ||
  run.tracks[scope].steps.some(
    (step) => modelCalls(step).length || step.children?.some((child) => hasTalk(run, child)),
  );

function agentsTalk(run, scope, past) {
  const track = run.tracks[scope];
  const entries = [];
  const calls = new Map();
  const add = (message, more) => {
    const call = message.role === "tool" && calls.get(message.tool_call_id);
    if (call) return (call.result = message);
    const own = message.tool_calls.map((made) => ({ ...made }));
    for (const made of own) calls.set(made.id, made);
    entries.push({ message, calls: own, ...more });
  };
  let state = stateBefore(track, 0);
  const earlier = [...past, ...state.messages.slice(0, state.first)];
  if (earlier.length) entries.push({ heading: "Earlier turns", isEarlier: true });
  for (const message of earlier) add(message, { isEarlier: true });
  if (earlier.length) entries.push({ heading: "This turn" });
  for (const message of state.messages.slice(state.first)) add(message, { id: rowId(scope, 0) });

  let speaker = null;
  track.steps.forEach((step, index) => {
    const id = rowId(scope, index);
    const asked = modelCalls(step);
    const member = step.node.includes(".") ? step.node.replace(/\.[^.]*$/, "") : track.graph;
    if (asked.length && /(^|\.)think$/.test(step.node) && member !== speaker) {
      if (speaker) entries.push({ heading: `${speaker} hands over to ${member}` });
      const [first] = argumentsOf(run, asked[0]).request.messages;
      if (first.role === "system") entries.push({ id, prompt: first.text, speaker: member });
      speaker = member;
    }
    noteCalls(run, step, id, entries.findLast((entry) => entry.calls?.length)?.calls ?? []);
    const known = state.messages.length;
    state = applyPatch(applyPatch(state, step.patch), track.prologues[index + 1]);
    const replies = asked.filter((effect) => !effect.unusable);
    for (const message of state.messages.slice(known)) {
      const isReply = message.role === "assistant";
      add(message, { id, ...(isReply && { speaker: member, effect: replies.shift() }) });
    }
    for (const [call, result] of Object.entries(state.results ?? {})) {
      if (calls.has(call)) calls.get(call).result = result;
    }
  });
  const error = track.status === "failed" && (track.steps.at(-1).failures?.at(-1) ?? run.error);
  const ending =
    error?.text || (track.status === "no answer" && "It reached max_iterations with no answer.");
  return ending ? [...entries, { id: rowId(scope, track.steps.length - 1), ending }] : entries;
}

/** Give the round's calls what a step did about them. Their keys are `add`, then `add:2`. */
function noteCalls(run, step, id, calls) {
  const counts = new Map();
  for (const call of calls) {
    counts.set(call.name, (counts.get(call.name) ?? 0) + 1);
    const key = counts.get(call.name) > 1 ? `${call.name}:${counts.get(call.name)}` : call.name;
    const found = {
      approval: step.questions?.findLast((question) => question.about?.call_id === call.id),
      effect: step.effects?.findLast((effect) => effect.kind === "tool" && effect.key === key),
      child: step.children?.findLast(
        (scope) => run.tracks[scope].key.replace(/ \(\d+\)$/, "") === key,
      ),
      refusal: step.refusals?.find((refused) => refused.id === call.id),
    };
    for (const [name, value] of Object.entries(found)) {
      if (value) Object.assign(call, { [name]: value, step: id });
    }
  }
}
