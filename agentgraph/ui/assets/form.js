// Controls that send something. They are off while it is on its way, and show why it was refused.

class Form {
  #problem = h("div", { role: "alert" });
  #control = null;
  element = h("fieldset.form");

  fill(...content) {
    fill(this.element, content, this.#problem);
    return this;
  }

  /** A control for `schema`. See `controlFor`. */
  static control(schema, label, more) {
    return controlFor(schema, { root: schema, label, depth: 0, isRequired: true, ...more });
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
      if (!(error instanceof Unfit)) this.refuse(error.message);
      return false;
    }
  }

  /** Show a refusal beside the field that it names, and else beneath the form. */
  refuse(text) {
    const fields = [
      ...text.matchAll(/the answer((?:\.[^ ]+)?) is invalid: (.*?)(?=; the answer|$)/gs),
    ];
    const [, path, reason] = text.match(/cannot take th[^:]*: (?:([\w.-]+): )?(.*)/s) ?? [];
    const problems = reason
      ? [[path ?? "", reason]]
      : fields.map(([, at, why]) => [at.slice(1), why]);
    const found = problems.map(([at, why]) => [this.#control?.find(at.split(".")), why]);
    const isPlaced = found.length > 0 && found.every(([control]) => control);
    if (isPlaced) for (const [control, why] of found) control.complain(why);
    fill(this.#problem, !isPlaced && errorBlock(text));
  }
}
