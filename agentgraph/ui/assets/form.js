// Controls that send something. They are off while it is on its way, and show why it was refused.

class Form {
  #problem = h("div", { role: "alert" });
  #control = null;
  #name;
  #sent = {};
  /** What has been entered. The tab keeps it under the form's name, so it outlives the page. */
  draft;
  element = h("fieldset.form");

  constructor(name) {
    this.#name = `draft ${name}`;
    this.draft = ifAllowed(() => JSON.parse(sessionStorage.getItem(this.#name))) ?? {};
    this.element.addEventListener("input", () =>
      ifAllowed(() => sessionStorage.setItem(this.#name, JSON.stringify(this.draft))),
    );
  }

  fill(...content) {
    fill(this.element, content, this.#problem);
    return this;
  }

  /** A control for `schema`. See `controlFor`. */
  control(schema, label, more) {
    const draft = partOf(this.draft, label);
    return controlFor(schema, { root: schema, label, draft, depth: 0, isRequired: true, ...more });
  }

  dropDraft() {
    ifAllowed(() => sessionStorage.removeItem(this.#name));
  }

  /** Whether the last request was this one, and was not refused. */
  hasSent(verb, body) {
    return this.#sent.text === JSON.stringify([verb, body]);
  }

  /** Let the same request count as a new one. */
  renew() {
    this.#sent = {};
  }

  /** As `perform`. The same request again has the same key, so the server acts on it once. */
  perform(id, verb, body) {
    if (!this.hasSent(verb, body))
      this.#sent = { text: JSON.stringify([verb, body]), key: crypto.randomUUID() };
    return perform(id, verb, { ...body, key: this.#sent.key });
  }

  /**
   * Run `work` on the JSON in `control`, if there is one. The form stays off if `work` succeeds.
   * Gives whether it did.
   */
  async send(control, work) {
    if (this.element.disabled) return false;
    this.#control = control;
    fill(this.#problem);
    try {
      const json = control?.read();
      // A disabled button would drop the focus, and with it a keyboard's place on the page.
      if (this.element.contains(document.activeElement)) {
        this.element.closest("[tabindex]")?.focus({ preventScroll: true });
      }
      this.element.disabled = true;
      await work(json);
      return true;
    } catch (error) {
      this.element.disabled = false;
      if (error instanceof Unfit) this.#showFirstProblem();
      else if (error instanceof Unreachable) fill(this.#problem, errorBlock(error.message));
      else this.refuse(error.message);
      return false;
    }
  }

  /** Show each part of a refusal beside the field or group that it names, and else beneath the form. */
  refuse(text) {
    this.renew();
    const fields = [
      ...text.matchAll(/the answer((?:\.[^ ]+)?) is invalid: (.*?)(?=; the answer|$)/gs),
    ];
    const [, path, reason] = text.match(/cannot take th[^:]*: (?:([\w.-]+): )?(.*)/s) ?? [];
    const problems = reason
      ? [[path ?? "", reason]]
      : fields.map(([, at, why]) => [at.slice(1), why]);
    if (!this.#control || !problems.length) return void fill(this.#problem, errorBlock(text));
    const reasons = new Map();
    for (const [at, why] of problems) {
      const control = this.#control.find(at.split("."));
      const plain = why.replace(/^(Value error|Assertion failed), /, "");
      reasons.set(control, [...(reasons.get(control) ?? []), plain]);
    }
    for (const [control, all] of reasons) control.complain(all.join("; "));
    this.#showFirstProblem();
  }

  #showFirstProblem() {
    // Not if the reader has gone on to something else meanwhile.
    const isHere = (this.element.closest("[tabindex]") ?? this.element).contains(
      document.activeElement,
    );
    if (isHere) this.element.querySelector("[aria-invalid=true]")?.focus();
  }
}
