// Editing a model call's prompt, and seeing the new reply beside the old one.

function rerunForm(run, effect, signal) {
  const { messages } = argumentsOf(run, effect).request;
  const form = new Form(`rerun ${run.id} ${effect.arguments}`);
  const editor = ([index, message]) => {
    const area = h("textarea.prose", {
      rows: 1,
      "aria-label": `Message ${index + 1} (${message.role})`,
    });
    drafted(area, partOf(form.draft, index), message.text);
    const calls = message.tool_calls.map((call) => textBlock(callText(call), "pre.call"));
    return field(message.role, (message.text || !calls.length) && area, calls);
  };
  const replies = h("div");
  const rerun = async () => {
    const entered = messages.map((_, index) => [index, form.draft[`.${index}`]?.entered]);
    const body = { call: effect.arguments, texts: Object.fromEntries(entered) };
    const id = await form.perform(run.id, "rerun", body);
    for (let isGoing = true; isGoing;) {
      const fork = merged(null, (await request(runPath(id), { signal })).document);
      fill(replies, bothReplies(fork), h("p.facts", "It is kept as the fork ", runLink(id), "."));
      if ((isGoing = fork.status === "running")) await pause(POLL_MILLISECONDS);
    }
    form.renew(); // a model may well reply otherwise to the same prompt
    return "Edit it again, if you like.";
  };
  const note = "The same model is asked once more, in a fork. No tool runs.";
  const above = paged([...messages.entries()], editor);
  return [verbForm(form, { above, note, label: "Run it again" }, rerun), replies];
}
