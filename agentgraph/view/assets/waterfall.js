// Time: a bar for each step, try and wait, and the totals beneath.

const SHARE_OF_STOPS = 0.25;

/** A function from seconds to a share of the width. Stops are shrunk, or a day's wait would hide all work. */
function scaleOf({ stops, last }) {
  const gaps = stops.map(([start, end]) => [start, end ?? last]);
  const stopped = gaps.reduce((sum, [start, end]) => sum + end - start, 0);
  const working = Math.max(last - stopped, 1e-5);
  const shrink = Math.min(1, (working * SHARE_OF_STOPS) / (stopped || 1));
  const place = (at) =>
    gaps.reduce((x, [start, end]) => x - Math.max(Math.min(at, end) - start, 0) * (1 - shrink), at);
  const width = place(last) || 1;
  return { share: (at) => place(at) / width, working, stopped, isShrunk: shrink < 1 };
}

/** A step's line, then one for each of its effects and waits. `bars` are [start, end, tone]. */
function linesOf(run, row) {
  const { step, track } = row;
  const end = step.end ?? (track.status === "failed" && step.failures?.at(-1).at) ?? false;
  const until = end === false ? (row.parent?.step.end ?? run.last) : end;
  const failedAt = step.failures?.map((failure) => failure.at) ?? [];
  const attempts = failedAt.map((at, i) => [failedAt[i - 1] ?? step.at, at, "failed"]);
  const rest = [failedAt.at(-1) ?? step.at, until, step.error ? "failed" : "step"];
  const name = row.parent ? `${track.key} › ${step.node}` : step.node;
  const note = step.arrow ? duration(step.seconds) : track.status;
  const bars = attempts.length && rest[0] === until ? attempts : [...attempts, rest];
  const own = {
    row,
    name,
    bars,
    note: failedAt.length ? `${note}, ${failedAt.length} failed` : note,
  };
  const effects = (step.effects ?? []).map((effect) => ({
    row,
    isPart: true,
    name: effect.model ?? effect.key,
    bars: effect.tries.map(([from, to, raised]) => [
      from,
      to ?? effect.lost ?? until,
      raised ? "failed" : effect.kind,
    ]),
    note: [
      effect.tries.at(-1)[1] === null ? effect.status : duration(effectSeconds(effect)),
      effect.tries.length > 1 && `${effect.tries.length} tries`,
      effect.spent?.tokens && spentText({ tokens: effect.spent.tokens }),
    ]
      .filter(Boolean)
      .join(", "),
  }));
  const waits = (step.questions ?? []).map((question) => {
    const deadline = question.expired && Math.max(question.deadline - run.started, question.at);
    const to = question.lost ?? question.end ?? (deadline === false ? null : Math.min(deadline, until));
    return {
      row,
      isPart: true,
      name: `waits for ${question.event ?? { clock: "a timer" }[question.waits_for] ?? "an answer"}`,
      bars: [[question.at, to ?? until, "wait"]],
      note: to === null ? "open" : question.lost ? question.status : duration(to - question.at),
    };
  });
  return [own, ...[...effects, ...waits].sort((one, other) => one.bars[0][0] - other.bars[0][0])];
}

class Waterfall {
  #list = new VirtualList("Waterfall", 24, (line) => this.#line(line));
  #caption = h("p.facts.caption");
  #totals = h("div.sums", { tabindex: 0, role: "group", "aria-label": "Totals" });
  #viewer;
  #scene = {};
  #lines = [];
  #scale;
  element = h("section.waterfall", this.#caption, this.#list.element, this.#totals);

  /** `viewer` has select(id) and link(id, ...content). */
  constructor(viewer) {
    this.#viewer = viewer;
  }

  show(scene) {
    const { run, rows, listed, pattern, selected, turns } = scene;
    if (run !== this.#scene.run || pattern !== this.#scene.pattern) {
      this.#lines = (pattern ? listed : rows).flatMap((row) => linesOf(run, row));
    }
    if (run !== this.#scene.run || turns !== this.#scene.turns) {
      const { working, stopped, isShrunk } = (this.#scale = scaleOf(run));
      const rest =
        stopped > 0 && `, ${duration(stopped)} stopped${isShrunk ? " (drawn shorter)" : ""}`;
      const key = (tone, text) => h("span.key", h("i", { "data-tone": tone }), text);
      const tones = {
        step: "step",
        model: "model",
        tool: "tool or effect",
        wait: "wait",
        failed: "failed",
      };
      fill(
        this.#caption,
        h("span", `${duration(working)} at work`, rest),
        Object.entries(tones).map((pair) => key(...pair)),
      );
      fill(this.#totals, totalsParts(scene, this.#viewer.link));
    }
    this.#scene = scene;
    this.#list.show(
      this.#lines,
      this.#lines.findIndex((line) => line.row === selected),
    );
  }

  #line({ row, isPart, name, bars, note }) {
    const bar = ([start, end, tone]) => {
      const element = h("i", {
        "data-tone": tone,
        title: `${duration(end - start)}, from ${duration(start)}`,
      });
      const [left, right] = [start, end].map(this.#scale.share);
      element.style.left = `${left * 100}%`;
      element.style.width = `${(right - left) * 100}%`;
      return element;
    };
    const label = h(isPart ? "span.part" : "b", name);
    label.style.paddingLeft = `${Math.min(row.depth + (isPart ? 1 : 0), 6) * 12}px`;
    return h(
      "div.lane",
      { onclick: () => this.#viewer.select(row.id) },
      label,
      h("span.bars", bars.map(bar)),
      h("span.facts", note),
    );
  }
}
