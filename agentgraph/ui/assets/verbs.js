// Recovering, waking, cancelling, sending an event and forking.

/** Fill `form`, with one button. `work(json)` may give a text to show, and the form is then free again. */
function verbForm(form, { note, above, control, label, tone = "primary" }, work) {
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
      form.dropDraft();
      if (told) form.element.disabled = false;
    });
  const last = buttons(button(label, send, tone), progress);
  return form.fill(above, note && h("p.facts", note), control?.element, last).element;
}

function recoveryCard({ id, node, recovery, obstacle }) {
  if (!recovery) return null;
  const { limit } = recovery;
  const form = new Form(`recover ${id} ${limit}`);
  const note = limit
    ? `It has used up its ${counted(limit, "step")}, so it needs a higher limit to go on.`
    : "The run goes on where it stopped, with today's code. A finished effect does not run again. Before an irreversible one that may have taken place is repeated, you are asked.";
  const control =
    limit && form.control({ type: "integer" }, "New limit of steps", { value: 2 * limit });
  const recover = async (json) =>
    void (await form.perform(id, "recover", { max_steps: json && Number(json) }));
  const why = recovery.obstacle ?? obstacle;
  const body = why
    ? h("p.facts", why)
    : verbForm(form, { note, control, label: "Recover" }, recover);
  return card("Stopped", node && `in ${node}`, [], body);
}

function wakingCard({ id, node, waking }) {
  if (!waking) return null;
  const form = new Form(`wake ${id}`);
  const note =
    "A deadline has passed or an event has come, and nothing has woken the run. It goes on with today's code, until it stops again.";
  const wake = async () => void (await form.perform(id, "wake", {}));
  const body = waking.obstacle
    ? h("p.facts", waking.obstacle)
    : verbForm(form, { note, label: "Wake it" }, wake);
  return card("Overdue", node && `in ${node}`, [], body);
}

function cancelForm(id) {
  const form = new Form(`cancel ${id}`);
  const note =
    "A run at work stops before its next effect or step. Its open questions close. It can be recovered later.";
  return verbForm(form, { note, label: "Cancel this run", tone: "danger" }, async () => {
    await form.perform(id, "cancel", {});
    return "Asked it to stop.";
  });
}

function eventForm(id) {
  const form = new Form(`send ${id}`);
  const properties = { name: { type: "string" }, value: {} };
  const control = form.control({ properties, required: ["name", "value"] }, "Event");
  const note = "The run reads the event when it comes to wait for one of that name.";
  return verbForm(form, { note, control, label: "Send" }, async (json) => {
    const { name, value } = parseJson(json);
    const event = { name: name.trim(), value: JSON.stringify(value) };
    const isRepeat = form.hasSent("send", event);
    await form.perform(id, "send", event);
    return isRepeat
      ? `Sent ${name} once. To send the same again, open this form anew.`
      : `Sent ${name}.`;
  });
}

/** It has no button until it can say which calls the fork may repeat. */
function forkForm(id, at) {
  const form = new Form(`fork ${id} ${at}`);
  const [holder, above] = [h("div", h("p.facts", "Reading the run…")), h("div.repeats")];
  const look = () => request(`${runPath(id)}/repeats`, { query: { at: `${at}` } });
  let shown;
  const fork = async (changes = "{}") => {
    const latest = await look();
    if (pretty(latest.calls) !== pretty(shown.calls)) {
      fill(above, repeatsParts((shown = latest), at));
      throw new Error("The run has gone on meanwhile. Look at its calls again before you fork.");
    }
    location.hash = runAddress(await form.perform(id, "fork", { at, changes }));
  };
  look().then(
    (repeats) => {
      fill(above, repeatsParts((shown = repeats), at));
      const tone = repeats.calls.length ? "danger" : "primary";
      fill(
        holder,
        verbForm(form, { above, control: changesControl(form), label: "Fork", tone }, fork),
      );
    },
    (error) => fill(holder, errorBlock(error.message)),
  );
  return holder;
}

function repeatsParts({ step, node, calls }, at) {
  const where = step === at ? "here" : `at step ${step}, since ${node} guards what follows`;
  const start = `A new run starts ${where}. Its effects take place for real, and no question from before that step is asked again.`;
  const count = counted(calls.length, "call");
  return [
    h("p.facts", start),
    calls.length
      ? h(
          "div.warning",
          h("b", `It may repeat ${count} that cannot be undone:`),
          h(
            "ul",
            paged(calls, (call) => h("li", call)),
          ),
        )
      : h("p.facts", "From there on, this run has made no call that cannot be undone."),
  ];
}
