// Editing a model call's prompt, and seeing the new reply beside the old one.

function retakeForm(run, effect, signal) {
  const { messages } = argumentsOf(run, effect).request;
  const edits = {};
  const editor = ([index, message]) => {
    const area = h("textarea.prose", {
      rows: 1,
      "aria-label": `Message ${index + 1} (${message.role})`,
    });
    area.value = message.text;
    area.oninput = () => (edits[index] = area.value);
    const calls = message.tool_calls.map((call) => textBlock(callText(call), "pre.call"));
    return field(message.role, (message.text || !calls.length) && area, calls);
  };
  const replies = h("div");
  const retake = async () => {
    const id = await perform(run.id, "retake", { call: effect.arguments, texts: edits });
    for (let isGoing = true; isGoing;) {
      const fork = merged(null, (await request(runPath(id), { signal })).document);
      fill(replies, bothReplies(fork), h("p.facts", "It is kept as the fork ", runLink(id), "."));
      if ((isGoing = fork.status === "running")) await pause(POLL_MILLISECONDS);
    }
    return "Edit it again, if you like.";
  };
  const note = "The same model is asked once more, in a fork. No tool runs.";
  return [
    paged([...messages.entries()], editor),
    verbForm({ note, label: "Run it again" }, retake),
    replies,
  ];
}
