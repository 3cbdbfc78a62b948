// A card for each question, from the asking to what became of the run.

const MOST_WATCHED = 400;
const AT_AN_END = ["done", "cancelled"];

/** Cards keep their place and their controls, and new ones come below. */
class Cards {
  #cards = new Map();
  #showsRun;
  element = h("div.cards");

  constructor({ showsRun }) {
    this.#showsRun = showsRun;
  }

  /** The cards that may yet change, as the server takes them. */
  get watched() {
    const live = [...this.#cards].filter(([, card]) => !card.isOver).map(([key]) => key);
    return live.slice(0, MOST_WATCHED).join(" ");
  }

  get isEmpty() {
    return this.#cards.size === 0;
  }

  has(runId, questionId) {
    return this.#cards.has(`${runId}.${questionId}`);
  }

  /** `asked` is when the request for these questions began, and `watched` what it named. */
  show(questions, asked, watched) {
    const gone = new Set(watched.split(" "));
    for (const question of questions) {
      const key = `${question.run.id}.${question.id}`;
      gone.delete(key);
      if (!this.#cards.has(key)) {
        if (question.state !== "open" && watched.includes(key)) continue; // dropped meanwhile
        this.#cards.set(key, new QuestionCard(question, this.#showsRun));
        this.element.append(this.#cards.get(key).element);
      }
      this.#cards.get(key).update(question, asked);
    }
    for (const key of gone) this.#cards.get(key)?.close("Its run has been deleted.");
  }

  dropClosed() {
    for (const [key, card] of this.#cards) {
      if (!card.isClosed) continue;
      card.element.remove();
      this.#cards.delete(key);
    }
  }
}

class QuestionCard {
  #form;
  #outcome = h("p.outcome", { role: "status" });
  #question;
  #refusals = 0;
  #isSending = false;
  #sentAt = 0;
  /** The answer that this card last sent: its `json`, and whether it `isTaken`, if that is known. */
  #own = null;
  isClosed = false;
  isOver = false;

  constructor(question, showsRun) {
    const { run, about, deadline, event, obstacle, doubt, race } = (this.#question = question);
    this.#form = new Form(`${run.id} ${question.id} ${question.asked_at}`);
    const isCall = question.approval || (doubt && "arguments" in about);
    const given = isCall ? about.arguments : about;
    const kind = event ? "Event" : doubt ? "Doubt" : isCall ? "Approval" : "Question";
    const facts = [
      h("span", `in ${question.node}`),
      showsRun && runLink(run.id),
      h("span", localTime(question.asked_at)),
    ];
    // An event can be stored without the run's code.
    const canAnswer = !obstacle || event;
    this.element = card(
      kind,
      showsRun && run.graph,
      facts,
      showsRun && h("p.chips", nameChips(run)),
      showsRun && run.subject && h("p.subject", run.subject),
      h("p.text.prompt", promptOf(question)),
      // Never cut short, since what is approved has to be seen whole.
      doubt && h("p.facts", `${doubt.call}:`),
      given !== null && h("pre", pretty(given)),
      doubt && about.error && errorBlock(about.error),
      race && h("p.facts.race", `The run waits for ${race}.`),
      deadline && h("p.facts", `Deadline: ${localTime(deadline)}`),
      obstacle && h("p.facts", obstacle),
      canAnswer && this.#form.fill(answerControls(this.#form, question, this.#answer)).element,
      this.#outcome,
    );
    this.element.tabIndex = -1;
  }

  /** What the server said in a request that began at `asked`. */
  update(question, asked) {
    if (this.#isSending || asked < this.#sentAt) return;
    const { state, refusals, run } = (this.#question = question);
    const isRefused = refusals.length > this.#refusals;
    const isStored = question.event && this.#sentAt && state === "open" && !isRefused;
    this.isClosed = state !== "open";
    this.isOver = this.isClosed && AT_AN_END.includes(run.status);
    this.element.classList.toggle("closed", this.isClosed);
    this.#form.element.disabled = Boolean(this.isClosed || isStored);
    if (isStored) return this.#say("Stored. The run reads it when it is next taken up.");
    if (this.isOver) this.#form.dropDraft();
    if (this.isClosed) return this.#say(...fateOf(question, this.#own));
    if (isRefused) {
      if (this.#own) this.#own.isTaken = false;
      [this.#refusals, this.#sentAt] = [refusals.length, 0];
      this.#form.refuse(refusals.at(-1));
      this.#say("The answer was refused, and the question is still open.", "failed");
    }
  }

  close(why) {
    this.isClosed = this.isOver = this.#form.element.disabled = true;
    this.#say(why);
  }

  #answer = async (control, toJson = (json) => json) => {
    const { run, id, event } = this.#question;
    const isSent = await this.#form.send(control, async (entered) => {
      const json = toJson(entered);
      this.#isSending = true;
      this.#own = { json };
      this.#say(
        `${answerWords(this.#question, parseJson(json))}. Passing it to the run…`,
        "running",
      );
      try {
        await (event
          ? this.#form.perform(run.id, "send", { name: event, value: json })
          : this.#form.perform(run.id, "answer", { question: id, answer: json }));
        this.#own.isTaken = true;
      } catch (error) {
        if (error instanceof Unreachable)
          this.#say("The answer may still reach the run.", "paused");
        else {
          this.#own.isTaken = false;
          this.#say("The answer was not taken.", "failed");
        }
        throw error;
      } finally {
        this.#isSending = false;
      }
    });
    if (isSent) this.#sentAt = performance.now();
  };

  #say(text, tone = "") {
    if (this.#outcome.textContent !== visible(text)) fill(this.#outcome, text);
    this.#outcome.dataset.tone = tone;
  }
}

/** The text and the tone for a question that is no longer open. `own` is what its card sent. */
function fateOf(question, own) {
  const { state, answer, answered_by: by, event } = question;
  if (state !== "answered") return runsFate(question);
  // An event that came second is stored too, so only its value tells.
  const isAlike = own && pretty(parseJson(own.json)) === pretty(answer);
  if (event ? isAlike : (own?.isTaken ?? isAlike)) return runsFate(question);
  const [text, tone] = runsFate(
    question,
    by && by !== "agentgraph ui" ? ` by ${by}` : " elsewhere",
  );
  if (!own) return [text, tone];
  const loss = event && own.isTaken ? "event was not used here" : "answer was dropped";
  return [`Your ${loss}, since another came first. ${text}`, "failed"];
}

function runsFate(question, byWhom = "") {
  const { state, answer, trouble, run } = question;
  const unused = answer === null ? "" : ", so its answer was not used";
  const withdrawn = `${question.event ? "No longer waited for" : "Withdrawn"}: something else came first${unused}`;
  const said =
    { expired: "Its deadline has passed", closed: "No longer open", withdrawn }[state] ??
    answerWords(question, answer) + byWhom;
  if (run.status === "failed") return [`${said}, but the run failed: ${run.problem}`, "failed"];
  if (run.status === "crashed") return [`${said}, but the run crashed in ${run.node}.`, "failed"];
  const standing = {
    running: `The run is going on, in ${run.node}.`,
    queued: "The run is waiting for a worker.",
    paused: `The run is paused, in ${run.node}.`,
    waiting: `The run now waits in ${run.node}.`,
    cancelled: "The run was cancelled.",
    done: `The run is done.${run.problem ? ` ${run.problem}` : ""}`,
  }[run.status];
  if (trouble) return [`${said}, but then ${trouble.replace(/\.$/, "")}. ${standing}`, "failed"];
  return [`${said}. ${standing}`, run.problem ? "paused" : run.status];
}
