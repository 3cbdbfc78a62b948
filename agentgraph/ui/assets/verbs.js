// Recovering, cancelling, sending an event and forking.

/** A form with one button. `work(json)` may give a text to show, and the form is then free again. */
function verbForm({ note, controls = [], control = controls[0], label, tone = "primary" }, work) {
  const form = new Form();
  const progress = h("span.facts", { role: "status" });
  const send = () =>
    form.send(control, async (json) => {
      fill(progress, "Working…");
      let told;
      try {
        told = await work(json);
      } finally {
        fill(progress, told);
      }
      if (told) form.element.disabled = false;
    });
  const elements = controls.map((one) => one.element);
  return form.fill(h("p.facts", note), elements, buttons(button(label, send, tone), progress))
    .element;
}

function recoveryCard({ id, node, recovery, obstacle }) {
  if (!recovery) return null;
  const { limit } = recovery;
  const note = limit
    ? `It has used up its ${counted(limit, "step")}, so it needs a higher limit to go on.`
    : "The run goes on where it stopped, with today's code. An effect whose error stopped it runs again, and a finished one does not.";
  const controls = limit
    ? [Form.control({ type: "integer" }, "New limit of steps", { value: 2 * limit })]
    : [];
  const recover = async (json) =>
    void (await perform(id, "recover", { max_steps: json && Number(json) }));
  const why = recovery.obstacle ?? obstacle;
  const body = why ? h("p.facts", why) : verbForm({ note, controls, label: "Recover" }, recover);
  return card("Stopped", node && `in ${node}`, [], body);
}

function cancelForm(id) {
  const note =
    "A run at work stops before its next effect or step. Its open questions close. It can be recovered later.";
  return verbForm({ note, label: "Cancel this run", tone: "danger" }, async () => {
    await request(`${runPath(id)}/cancel`, { body: {} });
    refreshSoon();
    return "Asked it to stop.";
  });
}

function eventForm(id) {
  const control = Form.control({
    properties: { name: { type: "string" }, value: {} },
    required: ["name", "value"],
  });
  const note = "The run reads the event when it comes to wait for one of that name.";
  return verbForm({ note, controls: [control], label: "Send" }, async (json) => {
    const { name, value } = parseJson(json);
    await perform(id, "send", { name: name.trim(), value: JSON.stringify(value) });
    return `Sent ${name}.`;
  });
}

function forkForm(id, at) {
  const note =
    "A new run starts here, with any fields that you change. Its effects take place for real, and approvals are asked for again.";
  return verbForm({ note, controls: [changesControl()], label: "Fork" }, async (changes = "{}") => {
    location.hash = runAddress(await perform(id, "fork", { at, changes }));
  });
}
