"""Running today's code on a recorded run's effects and answers, until the two part."""

from __future__ import annotations

import difflib
import json
from collections.abc import Callable
from itertools import islice
from typing import Any, NoReturn

from agentgraph.api import jobs
from agentgraph.api.run import Run
from agentgraph.errors import EffectError, GraphError, ReplayError, StateError
from agentgraph.graph.plan import Plan
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Effect, Question, Step, Track
from agentgraph.runtime.arguments import masked
from agentgraph.runtime.drift import carry_over, refuse
from agentgraph.runtime.signals import Halt, Stop
from agentgraph.runtime.world import UNANSWERED, Intent, World
from agentgraph.state.values import identical
from agentgraph.text import known_secrets, shorten, visible

_LONGEST_DIFF = 60


class Replay(World):
    """A world that only repeats `record`. Each effect gives its last outcome, with no retries or waits."""

    sleeps = False
    asks_responders = False

    def __init__(self, record: Record) -> None:
        self.record = record
        self._tracks = {track.address: track for track in record.tracks}
        self._renamed: dict[str, str | None] = {}

    def job(self, plan: Plan, deps: Any) -> jobs.Job:
        """The run again, under the same id, in a store of its own."""
        record, start = self.record, self.record.start
        at_start = Track(start.shape, record.top.state_before(0), None)
        state, _, renamed, problems = carry_over(plan, at_start, at_start.state)
        refuse(problems, record.id)
        began_midway = start.node != start.shape.nodes[0]
        node = (renamed.get(start.node) or start.node) if began_midway else None
        self._renamed = renamed
        return jobs.start(
            plan,
            state,
            deps,
            None,
            record.max_steps,
            node=node,
            error=start.error,
            run_id=record.id,
            world=self,
        )

    def settle(self, error: Exception) -> Run[Any]:
        """The replayed run, if `error` is the very failure that was recorded. Else raise."""
        run: Run[Any] | None = getattr(error, "run", None)
        if run is None or run.current is None or isinstance(error, ReplayError | GraphError):
            raise error
        then, now = self.record.error, run.error
        recorded = self.record.top.current
        if (
            then
            and now
            and recorded
            and (then.name, recorded.index) == (now.name, run.current.index)
        ):
            return run
        divergence = self._divergence(
            run.record.top, f"raised {now}, which the recorded step did not"
        )
        divergence.run = run
        raise divergence from error

    def entering(self, track: Track, step: Step) -> None:
        recorded = self._tracks.get(track.address)
        if recorded is None:
            self._diverge(track, f"began the child {track.key!r}, which was not recorded")
        if track.address and step.index == 0:
            self._compare_states(track, recorded.state_before(0), "was given another state")
        expected = self._step(track)
        if self._name(track, expected.node) != step.node:
            self._diverge(track, f"is where the recording has {expected.node}")
        if (
            expected is recorded.current
            and self.record.status in ("running", "cancelled")
            and not track.address
        ):
            raise Stop

    def left(self, track: Track, step: Step) -> None:
        recorded = self._tracks[track.address]
        if step.index >= len(recorded.steps):
            ending = self.record.error or f"is {self.record.status} here"
            self._diverge(track, f"finished, but the recording ends: {ending}", step)
        then = recorded.steps[step.index]
        if skipped := _done_in(then) - _done_in(step, ever=True):
            self._diverge(track, f"left out the recorded {min(skipped)}", step)
        if (then.edge, self._name(track, then.target)) != (step.edge, step.target):
            self._diverge(track, "took another edge", step, _diff(_way(then), _way(step)))
        if not identical(then.patch, step.patch):
            self._compare_states(
                track, recorded.state_before(step.index + 1), "left another state", step
            )

    def stand_in(self, track: Track, intent: Intent) -> Callable[[], Any]:
        step = self._step(track)
        same_key = step.activity.effects.get(intent.key)
        if not same_key:
            self._diverge(track, f"ran the effect {intent.key!r}, which was not recorded")
        effect = step.activity.effect(intent.key, intent.digest)
        if effect is None:
            change = _diff(same_key[-1].arguments, masked(intent.arguments, known_secrets()))
            self._diverge(track, f"gave the effect {intent.key!r} other arguments", diff=change)
        return lambda: self._outcome(track, step, effect, intent)

    def _outcome(self, track: Track, step: Step, effect: Effect, intent: Intent) -> Any:
        if effect.status == "done":
            try:
                return intent.result.decode(effect.result)
            except StateError as error:
                self._diverge(track, f"cannot use the recorded result of {effect.key!r}: {error}")
        if effect.errors and effect.status != "started":
            raise effect.errors[-1].rebuild()
        doubts = [question for question in step.questions if question.in_doubt == effect.key]
        if doubts and doubts[-1].answer == "fail":
            raise EffectError(f"The effect {effect.key!r} was in doubt, and was given up.")
        if not doubts and (failure := step.error or next(reversed(step.failures), None)):
            raise failure.rebuild()  # the node's timeout cut it off
        raise Stop

    def answer(self, track: Track, question: Question) -> Any:
        if recorded := self.record.questions.get(question.id):
            return recorded.answer if recorded.answered else UNANSWERED
        for asked in reversed(self._step(track).questions):
            if asked.key == question.key:
                change = _diff(_asked(asked), _asked(question))
                self._diverge(track, f"asked {question.key!r} differently", diff=change)
        raise Halt(self._divergence(track, f"asked {question.key!r}, which was not recorded"))

    def _step(self, track: Track) -> Step:
        recorded = self._tracks[track.address]
        index = len(track.steps)
        step = recorded.steps[index] if index < len(recorded.steps) else recorded.current
        assert step is not None, "`left` compares the targets"
        return step

    def _name(self, track: Track, node: str | None) -> str | None:
        return node if track.address or node is None else self._renamed.get(node) or node

    def _compare_states(
        self, track: Track, then: dict[str, Any], what: str, step: Step | None = None
    ) -> None:
        touched = {change["path"][0] for change in step.patch if change["path"]} if step else set()
        # A field that is new, and still has its default, is no change of behaviour.
        now = {
            name: value for name, value in track.state.items() if name in then or name in touched
        }
        if then != now:
            self._diverge(track, what, step, _diff(then, now))

    def _diverge(
        self, track: Track, what: str, step: Step | None = None, diff: str = ""
    ) -> NoReturn:
        raise Halt(self._divergence(track, what, step, diff))

    def _divergence(
        self, track: Track, what: str, step: Step | None = None, diff: str = ""
    ) -> ReplayError:
        step = step or track.current
        assert step is not None
        inside = "".join(f"step {index}, child {key!r}, " for index, key in track.address)
        message = visible(
            f"Run {self.record.id} diverges at {inside}step {step.index}: {step.node} {what}."
        )
        return ReplayError(f"{message}\n{diff}".rstrip(), step.index, step.node, diff)


def _done_in(step: Step, ever: bool = False) -> set[str]:
    """What a step did through `ctx`: `ever`, or else surely in its last attempt."""
    if step.failures and not ever:
        last = step.activity.retries
        return {
            f"effect {e.key!r}" for e in step.effects if e.attempt == last and e.status == "done"
        }
    return {
        *(f"effect {effect.key!r}" for effect in step.effects),
        *(f"question {question.key!r}" for question in step.questions if not question.in_doubt),
        *(f"child {child.key!r}" for child in step.children),
    }


def _way(step: Step) -> dict[str, Any]:
    return {"edge": step.edge, "to": step.target or "END"} | (
        {"error": str(step.error)} if step.error else {}
    )


def _asked(question: Question) -> dict[str, Any]:
    return {"prompt": question.prompt, "about": question.about, "answer": question.schema}


def _diff(then: Any, now: Any) -> str:
    def lines(value: Any) -> list[str]:
        return json.dumps(value, indent=2, ensure_ascii=False).replace("\\n", "\\n\n").split("\n")

    found = difflib.unified_diff(lines(then), lines(now), "recorded", "now", n=2, lineterm="")
    return "\n".join(visible(shorten(line, 400)) for line in islice(found, _LONGEST_DIFF))
