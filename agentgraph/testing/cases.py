"""Running an agent or a graph over cases and scoring them, to compare one with another."""

from __future__ import annotations

import asyncio
import inspect
import math
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from numbers import Number
from typing import Any, Protocol

from agentgraph import Graph, GraphError, Run, Store, open_store
from agentgraph.agent import Agent
from agentgraph.agent.agent import anew, unattended
from agentgraph.api import verbs
from agentgraph.api.forms import BaseJob, awaitable, blocking
from agentgraph.api.lookup import checked_store
from agentgraph.engine.digests import digest_of
from agentgraph.engine.executors import Executor
from agentgraph.journal.failure import Failure
from agentgraph.journal.usage import NOTHING, dollars, total_cost
from agentgraph.models.prices import as_dollars
from agentgraph.support.functions import awaited, is_async
from agentgraph.support.makers import Maker
from agentgraph.support.threads import in_thread
from agentgraph.testing.given import GivenHooks, OwnDeps, full_key
from agentgraph.testing.report import PASSED, Case, CaseReport, CaseResult
from agentgraph.view.actions import placed_in

Subject = Agent[Any] | Graph[Any, Any]
Scorer = Callable[[CaseResult], float | Awaitable[float]]
Score = Callable[[CaseResult], Awaitable[None]]
"""Fills in a result's scores."""
MakeDeps = Callable[..., Any]


def _run_cases(
    subject: Subject,
    cases: Iterable[Case],
    *,
    make_deps: MakeDeps | None = None,
    scorers: Mapping[str, Scorer] = {},
    trials: int = 1,
    concurrency: int = 4,
    max_cost: Decimal | float | None = None,
    store: Store | None = None,
    progress: bool = True,
) -> BaseJob[CaseReport]:
    """Run each case `trials` times, for real, on a graph or on a fresh copy of an agent.

    Args:
        make_deps: Makes each trial's deps, from nothing or from the case's tags.
        scorers: Functions from a `CaseResult` to a number or a bool, by name. Higher is better.
        max_cost: No more cases begin once models and judges have cost this many US dollars.
        store: Where the runs go; by default the agent's, or else one in memory.
        progress: Show a bar in a terminal or notebook.
    """
    check_subject("run_cases", subject)
    keyed = _keyed(list(cases), is_agent=isinstance(subject, Agent))
    store = checked_store(store) or getattr(subject, "store", None) or open_store()
    runner = _RealRunner(subject, maker_of(make_deps), store)
    return Batch([runner], keyed, scorers, trials, concurrency, max_cost, progress)


run_cases, arun_cases = blocking(_run_cases), awaitable(_run_cases)


class Runner(Protocol):
    """One graph or agent, ready to be tried on cases."""

    name: str
    store: Store | None

    async def run(self, item: Any, executor: Executor, score: Score) -> CaseResult:
        """Try one case, and have it scored. Whatever the case raises is in the result."""


@dataclass
class Batch(BaseJob[CaseReport]):
    """Tries runners on items, and scores the results, within a ceiling on the cost.

    They take each item in turn, so all have the same cases. Each gets one of the `reports`, and the
    first is the job's result.
    """

    runners: Sequence[Runner]
    items: Sequence[Any]
    scorers: Mapping[str, Scorer]
    trials: int
    concurrency: int
    max_cost: Decimal | float | None
    progress: bool
    reports: list[CaseReport] = field(default_factory=list, init=False)
    _spent: Decimal | None = field(default=NOTHING, init=False)

    def __post_init__(self) -> None:
        for name in ("trials", "concurrency"):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise GraphError(f"{name} must be a positive integer, not {value!r}.")
        if self.max_cost is not None and not as_dollars(self.max_cost):
            raise GraphError(f"max_cost must be a positive number, not {self.max_cost!r}.")
        if not isinstance(self.scorers, Mapping) or not all(
            isinstance(name, str) and callable(fn) for name, fn in self.scorers.items()
        ):
            raise GraphError('scorers is a dict of functions by name, such as {"short": is_short}.')
        if PASSED in self.scorers:
            raise GraphError(f"Every report has the score {PASSED!r}. Give yours another name.")

    async def on(self, executor: Executor) -> CaseReport:
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        console, total = Console(stderr=True), len(self.items) * self.trials
        bar = Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
            disable=not (self.progress and (console.is_terminal or console.is_jupyter)),
        )
        task, places = bar.add_task("Cases", total=total), iter(range(total))
        done: dict[int, list[CaseResult]] = {}

        async def work() -> None:
            while not self._over_budget() and (place := next(places, None)) is not None:
                index, trial = divmod(place, self.trials)
                item, score = self.items[index], partial(self._score, trial)
                done[place] = [await runner.run(item, executor, score) for runner in self.runners]
                bar.update(task, advance=1, description=f"Cases, {dollars(self._spent)}")

        with bar:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(self.concurrency, total)):
                    group.create_task(work())
        why = f"It stopped after {len(done):,} of {total:,}: {self._over_budget()}"
        cut_short = why if len(done) < total else None
        self.reports = [
            CaseReport([done[at][side] for at in sorted(done)], one.store, cut_short, one.name)
            for side, one in enumerate(self.runners)
        ]
        return self.reports[0]

    def _over_budget(self) -> str | None:
        if self.max_cost is None:
            return None
        if self._spent is None:
            return "a model's price is not known, so the ceiling cannot be kept to. Give it price=."
        if self._spent >= (ceiling := Decimal(str(self.max_cost))):
            return f"it had cost {dollars(self._spent)}, and the ceiling is {dollars(ceiling)}."
        return None

    async def _score(self, trial: int, result: CaseResult) -> None:
        result.trial = trial
        for name, scorer in self.scorers.items():
            given: Any
            try:
                # A sync one may wait for a model, which must not hold up the other cases.
                work = (
                    scorer(result) if is_async(scorer) else await in_thread(partial(scorer, result))
                )
                given = await awaited(work)
                result.scores[name] = _as_score(given)
                note = getattr(given, "reason", "")
            except Exception as error:
                # To leave it out would flatter whichever agent stops or fails more often.
                given, note, result.scores[name] = error, str(Failure.of(error)), 0.0
                result.unscored += (name,)
            if note:
                result.notes[name] = str(note)
            result.scoring_cost = total_cost(result.scoring_cost, getattr(given, "cost", NOTHING))
        self._spent = total_cost(self._spent, result.cost, result.scoring_cost)


def _as_score(given: Any) -> float:
    if not (hasattr(given, "__float__") and math.isfinite(given)):
        raise TypeError(f"it gave {given!r}. Return a number or a bool.")
    return float(given)


def check_subject(verb: str, subject: Any) -> None:
    """Raise unless `subject` is an agent or a graph."""
    if not isinstance(subject, Agent | Graph):
        raise GraphError(f"{verb} takes an Agent or a Graph, not a {type(subject).__name__}.")


def maker_of(make_deps: MakeDeps | None) -> Maker | None:
    """`make_deps` as the engine takes it. It is given a run's tags if it needs an argument."""
    if make_deps is None:
        return None
    if not callable(make_deps):
        raise GraphError(
            "make_deps is a function that gives deps, such as lambda tags: Shop(tags)."
        )
    try:
        inspect.signature(make_deps).bind()
    except TypeError:
        return Maker(make_deps)
    return Maker(lambda _: make_deps())


def _keyed(cases: list[Case], is_agent: bool) -> list[tuple[Case, tuple[str, int]]]:
    """The cases, checked, each with the key by which another report knows it."""
    if not cases or not all(isinstance(case, Case) for case in cases):
        raise GraphError('Give one or more cases, such as [Case("What is 2+2?", "4")].')
    seen, keyed = Counter[str](), []
    for case in cases:
        if isinstance(case.query, str) != is_agent:
            raise GraphError("An agent's case is a query, and a graph's is its state.")
        if not is_agent and (isinstance(case.expect, str) or case.messages):
            raise GraphError("A graph has no reply or messages. Expect a function of the run.")
        name = case.id or digest_of(case.query, list(case.messages), dict(case.tags))
        seen[name] += 1
        keyed.append((case, (name, seen[name])))
    return keyed


class _CaseHooks(GivenHooks):
    async def sleep(self, seconds: float, wait: Callable[[float], Awaitable[Any]]) -> None:
        await wait(seconds)  # a retry's pause, which a real service needs


class _RealRunner:
    def __init__(self, subject: Subject, maker: Maker | None, store: Store) -> None:
        self.name = subject.plan.shape.name
        self.store: Store | None = store
        self._subject = subject
        self._maker = maker

    async def run(self, item: Any, executor: Executor, score: Score) -> CaseResult:
        (case, key), began = item, time.perf_counter()
        run, problem = await self._run(case)
        is_done = problem is None and run is not None and run.status == "done"
        result = CaseResult(case, "unfinished", problem, time.perf_counter() - began, key=key)
        if run:
            result.problem = problem or await _check(case, run)
            result.load, result.cost = lambda: run, run.cost
            result.steps, result.tokens = len(run.steps), run.usage.total_tokens
            result.actions = [p.action for p in placed_in(run.record.top) if p.is_action]
        if is_done:
            result.outcome = "same" if result.passed else "changed_answer"
        await score(result)
        return result

    async def _run(self, case: Case) -> tuple[Run[Any] | None, str | None]:
        """The case's run, if it began, and its error."""
        executor, run = Executor(), None
        wrap: Callable[[Run[Any]], Run[Any]] = lambda run: run  # noqa: E731

        async def start(deps: Any) -> Run[Any]:
            nonlocal wrap
            subject, tags = self._subject, dict(case.tags)
            # Children that are bound to real deps get the case's own too.
            own = None if deps is None else OwnDeps(deps, subject.deps_type)
            hooks = _CaseHooks(case.answers, deps=own)
            if isinstance(subject, Graph):
                deps = subject.deps_for(deps)
                job = verbs.start(
                    subject.plan, case.query, deps, self.store, tags=tags, hooks=hooks
                )
            else:
                twin = unattended(
                    subject if subject.conversation.user is None else anew(subject), self.store
                )
                twin.reset()  # or a case would begin with whichever agent was last handed to
                twin.messages = [*subject.conversation.opening, *case.messages]
                query = twin.job(case.query, deps=deps, tags=tags)
                live, wrap = await executor.call(query.setup.live_deps), query.setup.wrap
                job = query.graph_job(live, hooks=hooks)
            return await job.on(executor)

        try:
            if self._maker is None:
                run = await start(None)
            else:
                async with self._maker.made(dict(case.tags), _invoke) as made:
                    run = await start(made)
        except Exception as error:
            run = getattr(error, "run", None) or run
            return run and wrap(run), str(Failure.of(error))
        return wrap(run), None


async def _invoke(fn: Callable[..., Any], *args: Any) -> Any:
    return await awaited(await in_thread(partial(fn, *args)))


async def _check(case: Case, run: Any) -> str | None:
    """Why a run that raised nothing is not what the case expects."""
    if run.status != "done":
        keys = ", ".join(
            repr(full_key(run.record.scopes[question.scope], question.key))
            for question in run.questions
        )
        return f"It paused on {keys}. Give the case answers." if keys else f"It is {run.status}."
    if case.expect is None:
        return None
    if isinstance(case.expect, str):
        found = _is_said(case.expect, run.text)
        return None if found else f"{case.expect!r} is not in {run.text!r}"
    try:
        verdict = await awaited(case.expect(run))
        if isinstance(verdict, Number) and not isinstance(verdict, bool):
            return f"The check gave the number {verdict}. Return a bool, or give it in scorers=."
        if verdict:
            return None
    except Exception as error:
        return f"The check raised {Failure.of(error)}"
    return f"The check gave {verdict!r} for {getattr(run, 'text', run.state)!r}"


def _is_said(expected: str, text: str) -> bool:
    """Whether `text` holds `expected`, and not only as part of another number: 5 is not in 15."""
    before = r"(?<!\d)(?<!\d[.,])(?<!(?<!\w)[-\u2212])" if expected[:1].isdigit() else ""
    after = r"(?!\d|,\d{3}|\.\d*[1-9])" if expected[-1:].isdigit() else ""
    return bool(re.search(before + re.escape(expected) + after, text))
