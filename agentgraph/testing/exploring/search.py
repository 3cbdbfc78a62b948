"""`explore`: trials in the order of their faults and then their steps."""

import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count, zip_longest
from typing import Any, NamedTuple

from agentgraph import Agent, AgentGraphWarning, Graph, GraphError
from agentgraph.graph.shape import Edge, Shape
from agentgraph.support.functions import is_async, name_of
from agentgraph.testing.exploring.choices import Offer, Point
from agentgraph.testing.exploring.counterexample import Counterexample
from agentgraph.testing.exploring.event_loop import TimelessExecutor
from agentgraph.testing.exploring.trial import Trial
from agentgraph.testing.exploring.world import Check, Setting, World
from agentgraph.testing.scripted import ScriptError

Lists = Mapping[str, Sequence[Any]]
_PROGRESS_SECONDS = 5
_FIRST_REPEATS = 2


@dataclass(frozen=True)
class Exploration:
    """A search that found nothing wrong. `cut_short` says what kept it from being `complete`.

    `never_taken` has the edges, of children too, that no trial took.
    """

    trials: int
    never_taken: list[Edge]
    cut_short: list[str]

    @property
    def complete(self) -> bool:
        """Whether every way was tried to its end."""
        return not self.cut_short


def explore(
    subject: Graph[Any, Any] | Agent,
    given: Any,
    *,
    make_deps: Callable[[], Any] | None = None,
    invariant: Check | None = None,
    answers: Lists | None = None,
    events: Lists | None = None,
    errors: Lists | None = None,
    replies: Sequence[Any] | Lists | None = None,
    faults: int = 2,
    sometimes: Check | Sequence[Check] = (),
    choices: Mapping[str, str] | None = None,
    max_trials: int = 100_000,
    max_seconds: float = 60,
    max_writes: int = 1000,
    reduce: bool = True,
    **options: Any,
) -> Exploration:
    """Run a graph or an agent with every answer, event, reply and order, and up to `faults` faults.

    Raises `Counterexample` if `invariant(run, deps)` fails at some stop, or the user's code fails a run.

    Args:
        given: A state, a query, or a list of queries that are the turns of one thread.
        make_deps: Makes the outside world anew for each trial.
        answers, events, errors: What else to try, in a list for each key or event.
        replies: What the model may say at every turn, or a list for each key of a model's call.
        sometimes: Conditions on `(run, deps)`, each of which some trial must meet.
        choices: Those of a counterexample, to try it alone. If they no longer fit, all is tried.
        max_trials, max_seconds, max_writes: Limits on the search, and on one trial's journal.
        reduce: Skip the crashes that are the same as others.
        options: For the subject's `run`, such as `tags`, `max_iterations` or `if_busy`.
    """
    __tracebackhide__ = True
    arguments = {
        name: value
        for name, value in locals().items()
        if name not in ("options", "__tracebackhide__")
    } | options
    if "max_steps" in options:
        raise GraphError("explore limits a trial by its writes. Pass max_writes.")
    conditions = [sometimes] if callable(sometimes) else list(sometimes)
    _check(subject, make_deps, [invariant, *conditions], faults, replies)
    inputs = given if isinstance(subject, Agent) and isinstance(given, list) else [given]
    options = ({"thread": "explored"} if len(inputs) > 1 else {}) | options
    setting = Setting(
        subject,
        inputs,
        options,
        make_deps,
        invariant=invariant,
        sometimes=conditions,
        answers=Offer("answers", answers),
        events=Offer("events", events),
        errors=Offer("errors", errors),
        replies=Offer("replies", replies if isinstance(replies, Mapping) else None),
        any_reply=() if isinstance(replies, Mapping | None) else replies,
        max_writes=max_writes,
        reduces=reduce,
    )
    with closing(TimelessExecutor()) as executor, warnings.catch_warnings():
        warnings.simplefilter("ignore", AgentGraphWarning)  # such as max_iterations, in many trials
        search = _Search(setting, executor)
        found = search.play(choices) if choices is not None else None
        if is_replay := found is not None and (
            found.problem is not None or found.chooser.made == choices
        ):
            search.cut_short.append("only the given choices were tried")
        else:
            found = search.run(faults, max_trials, max_seconds)
    if found and found.problem:
        raise Counterexample(
            found, search.trials, [] if is_replay else search.cut_short, arguments
        ) from None
    if not is_replay:
        search.conclude()
    return Exploration(search.trials, search.never_taken(subject.plan.shape), search.cut_short)


def _check(subject: Any, make_deps: Any, checks: list[Any], faults: Any, replies: Any) -> None:
    if not isinstance(subject, Graph | Agent):
        raise GraphError(f"explore takes a Graph or an Agent, not a {type(subject).__name__}.")
    if not callable(make_deps) and (make_deps is not None or subject.bound_deps is not None):
        raise GraphError(
            "Each trial needs deps of its own, which its effects run on. "
            "Pass make_deps=, a function that makes new ones."
        )
    if any(check is not None and (not callable(check) or is_async(check)) for check in checks):
        raise GraphError("An invariant or a condition is a plain function of (run, deps).")
    if type(faults) is not int or faults < 0:
        raise GraphError(f"faults is a whole number from 0 up, not {faults!r}.")
    if not isinstance(replies, list | tuple | Mapping | None):
        raise GraphError('replies is a list, such as [call("refund", amount=5), "Done."].')


class _Later(NamedTuple):
    """A trial still to come. It differs from an earlier one at `point`, the one with index `last`."""

    faults: int
    steps: int
    order: int
    choices: dict[str, str]
    last: int
    point: Point | None


class _Search:
    """Plays a trial, and queues another for each option that it did not take at each of its choices."""

    def __init__(self, setting: Setting, executor: TimelessExecutor) -> None:
        self.trials = 0
        self.cut_short: list[str] = []
        self._setting = setting
        self._executor = executor
        self._taken: set[tuple[str, Edge]] = set()
        self._shapes: dict[str, Shape] = {}
        self._met: set[int] = set()

    def play(self, choices: Mapping[str, str]) -> Trial:
        """Play one trial, and count what it reached."""
        trial = self._played(choices)
        self.trials += 1
        self._taken |= trial.world.taken
        self._shapes |= trial.world.shapes
        self._met |= trial.met
        if trial.world.is_too_deep:
            self._cut(f"a trial reached max_writes={self._setting.max_writes:,}")
        return trial

    def _played(self, choices: Mapping[str, str]) -> Trial:
        return Trial(World(self._setting, choices), self._executor).play()

    def run(self, most_faults: int, max_trials: int, max_seconds: float) -> Trial | None:
        """Search, and give the failing trial with the fewest faults and steps, if there is one."""
        order, pending, best = count(), Counter[int](), None
        queue = [_Later(0, 0, next(order), {}, -1, None)]
        began = reported = time.monotonic()
        while queue and not (best and queue[0][:2] > _cost(best)[:2]):
            now = time.monotonic()
            if self.trials >= max_trials or now - began > max_seconds:
                self._cut(
                    f"it reached max_trials={max_trials:,}"
                    if self.trials >= max_trials
                    else f"it reached max_seconds={max_seconds}"
                )
                break
            faults, _, _, choices, last, point = heappop(queue)
            if now - reported > _PROGRESS_SECONDS:
                reported = now
                print(
                    f"explore: {self.trials:,} trials so far, now with {faults} of {most_faults} faults",
                    file=sys.stderr,
                )
            trial = self.play(choices)
            points = trial.chooser.points
            if point and (last >= len(points) or points[last].trail != point.trail):
                raise _not_deterministic(
                    point.name, points[last].name if last < len(points) else "its end"
                )
            if point is None or (trial.problem and (best is None or _cost(trial) < _cost(best))):
                self._repeat(trial)
                best = trial if trial.problem else None
            for index, later in enumerate(points[last + 1 :], last + 1):
                if (cost := faults + later.is_fault) > most_faults:
                    continue
                for option in later.options[1:]:
                    if cost > faults and pending[cost] > max_trials:  # its turn could never come
                        break
                    pending[cost] += 1
                    wanted = choices | {later.name: option}
                    heappush(queue, _Later(cost, later.steps, next(order), wanted, index, later))
        return best

    def _repeat(self, trial: Trial) -> None:
        """Make sure that the same choices give the same trial."""
        for _ in range(_FIRST_REPEATS):
            again = self._played(trial.chooser.made)
            names = (
                [p.name for p in t.chooser.points] + ["a failure" if t.problem else "its end"]
                for t in (trial, again)
            )
            for then, now in zip_longest(*names):
                if then != now:
                    raise _not_deterministic(then, now)

    def _cut(self, reason: str) -> None:
        if reason not in self.cut_short:
            self.cut_short.append(reason)

    def conclude(self) -> None:
        """Raise if the search has missed what it was meant to reach, and warn if it was cut short."""
        __tracebackhide__ = True
        setting = self._setting
        advice = " Raise that limit, or offer fewer choices." if self.cut_short else ""
        if not self.cut_short:
            for offer in (setting.answers, setting.events, setting.errors, setting.replies):
                offer.check_used()
        self.cut_short += setting.left_out
        why = f" It was cut short: {', and '.join(self.cut_short)}." if self.cut_short else ""
        for index, condition in enumerate(setting.sometimes):
            if index not in self._met:
                raise ScriptError(
                    f"None of {self.trials:,} trials met sometimes[{index}], {name_of(condition)}.{why}"
                )
        if self.cut_short:
            warnings.warn(
                f"explore is NOT complete after {self.trials:,} trials.{why}{advice}",
                AgentGraphWarning,
                stacklevel=3,
            )

    def never_taken(self, top: Shape) -> list[Edge]:
        """The edges of `top`, and of the children that it declares or has called, that no trial took."""
        shapes = {top.name: top} | self._shapes
        for shape in (found := list(shapes.values())):
            children = (child for same in shape.calls.values() for child in same)
            found += (shapes.setdefault(c.name, c) for c in children if c.name not in shapes)
        return [
            edge for shape in found for edge in shape.edges if (shape.name, edge) not in self._taken
        ]


def _cost(trial: Trial) -> tuple[int, int, int]:
    return trial.chooser.faults, trial.chooser.steps, len(trial.chooser.made)


def _not_deterministic(then: str, now: str) -> ScriptError:
    where = (
        f'came once to "{then}", and once to "{now}"'
        if then != now
        else f'came to "{then}" by two ways'
    )
    return ScriptError(
        f"This code is not deterministic: with the same choices, it {where}. Take the time and "
        "random values from deps, and keep all that outlives a trial in what make_deps makes."
    )
