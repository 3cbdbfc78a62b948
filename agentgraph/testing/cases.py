"""Running an agent over a list of cases, to compare one model, prompt or table with another."""

import asyncio
import re
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from agentgraph import GraphError, Store, open_store
from agentgraph.agent import Agent, AgentRun
from agentgraph.agent.agent import unattended
from agentgraph.engine.executors import DrivenExecutor
from agentgraph.journal.failure import Failure
from agentgraph.support.secrets import redact
from agentgraph.support.text import shorten, visible
from agentgraph.testing.given import GivenHooks, full_key


@dataclass(frozen=True)
class Case:
    """A query, and a text that the reply must contain or a function that judges the run.

    The function passes the case by returning a true value. `answers` are for approvals, by key.
    """

    query: str
    expect: str | Callable[[AgentRun], object]
    _: KW_ONLY
    answers: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not (isinstance(self.expect, str) or callable(self.expect)):
            raise GraphError(
                f"A case expects a text or a function of the run, not {self.expect!r}."
            )


@dataclass(frozen=True)
class CaseResult:
    """How one case went. `problem` says why it failed; `run` is None if it could not begin."""

    case: Case
    run: AgentRun | None
    problem: str | None
    seconds: float

    @property
    def passed(self) -> bool:
        """Whether the run ended as the case expects."""
        return self.problem is None

    @property
    def steps(self) -> int:
        """How many steps the run finished."""
        return len(self.run.steps) if self.run else 0

    @property
    def tokens(self) -> int:
        """The tokens of the run's model calls."""
        return self.run.usage.total_tokens if self.run else 0


@dataclass(frozen=True)
class CaseReport:
    """The `results` in the order of the cases, and the `store` of their runs. `str()` is a table."""

    results: list[CaseResult]
    store: Store

    @property
    def pass_rate(self) -> float:
        """The share of cases that passed, from 0 to 1."""
        return sum(result.passed for result in self.results) / len(self.results)

    def __str__(self) -> str:
        results = self.results
        lines = [f"result  steps   tokens  seconds  {'run':16}  case"]
        for result in results:
            lines.append(
                f"{'pass' if result.passed else 'FAIL':6}  {result.steps:5}  {result.tokens:7,}  "
                f"{result.seconds:7.2f}  {result.run.id if result.run else '':16}  "
                + _line(result.case.query, 60)
            )
            if result.problem:
                lines.append(f"        {_line(result.problem, 200)}")
        steps, tokens, seconds = (
            sum(getattr(result, name) for result in results) / len(results)
            for name in ("steps", "tokens", "seconds")
        )
        passed = sum(result.passed for result in results)
        lines.append(
            f"{passed} of {len(results)} passed ({self.pass_rate:.0%}). "
            f"Mean per case: {steps:.1f} steps, {tokens:,.0f} tokens, {seconds:.2f} s."
        )
        return "\n".join(lines)


def run_cases(
    agent: Agent,
    cases: Iterable[Case],
    *,
    concurrency: int = 4,
    store: Store | None = None,
    progress: bool = True,
) -> CaseReport:
    """Run each case on a copy of `agent` with a fresh conversation, `concurrency` at a time.

    Runs go to `store`, else the agent's, else one in memory. `progress` shows a bar in a terminal
    or notebook.
    """
    work = arun_cases(agent, cases, concurrency=concurrency, store=store, progress=progress)
    return DrivenExecutor().run(work)


async def arun_cases(
    agent: Agent,
    cases: Iterable[Case],
    *,
    concurrency: int = 4,
    store: Store | None = None,
    progress: bool = True,
) -> CaseReport:
    """The async twin of `run_cases`."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    if not isinstance(agent, Agent):
        raise GraphError(
            f"run_cases takes an Agent, not a {type(agent).__name__}. For a graph, use run_graph."
        )
    cases = list(cases)
    if not cases or not all(isinstance(case, Case) for case in cases):
        raise GraphError('Give one or more cases, such as [Case("What is 2+2?", "4")].')
    if type(concurrency) is not int or concurrency < 1:
        raise GraphError(f"concurrency must be a positive integer, not {concurrency!r}.")
    kept = store or agent.store or open_store()
    slots = asyncio.Semaphore(concurrency)
    console = Console(stderr=True)
    bar = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (progress and (console.is_terminal or console.is_jupyter)),
    )
    task = bar.add_task("Cases", total=len(cases))

    async def run(case: Case) -> CaseResult:
        async with slots:
            twin = unattended(agent, kept)
            twin.messages = agent.conversation.opening
            result = await _run_case(twin, case)
        bar.advance(task)
        return result

    with bar:
        async with asyncio.TaskGroup() as group:
            running = [group.create_task(run(case)) for case in cases]
    return CaseReport([one.result() for one in running], kept)


async def _run_case(agent: Agent, case: Case) -> CaseResult:
    run, problem, began = None, None, time.perf_counter()
    try:
        given = GivenHooks(case.answers)
        run = await agent.arun(case.query)
        while answers := given.answers_to(run.questions, run):
            run = await agent.aresume(run, answers)
    except Exception as error:
        run, problem = getattr(error, "run", None) or run, str(Failure.of(error))
    seconds = time.perf_counter() - began
    if run and not problem:
        problem = _judge(case, run)
    return CaseResult(case, run, problem, seconds)


def _judge(case: Case, run: AgentRun) -> str | None:
    if run.status != "done":
        keys = ", ".join(
            repr(full_key(run.record.scopes[question.scope], question.key))
            for question in run.questions
        )
        return f"It paused on {keys}. Give the case answers." if keys else f"It is {run.status}."
    if isinstance(case.expect, str):
        found = _stands_in(case.expect, run.text)
        return None if found else f"{case.expect!r} is not in {run.text!r}"
    try:
        verdict = case.expect(run)
    except Exception as error:
        return f"The check raised {Failure.of(error)}"
    if asyncio.iscoroutine(verdict):
        verdict.close()
        return "The check is async. Give a plain function."
    return None if verdict else f"The check gave {verdict!r} for {run.text!r}"


def _line(text: str, width: int) -> str:
    return shorten(visible(redact(" ".join(text.split()))), width)


def _stands_in(expected: str, text: str) -> bool:
    """Whether `text` holds `expected`, and not only as part of another number: 5 is not in 15."""
    before = r"(?<!\d)(?<!\d[.,])(?<!(?<!\w)[-\u2212])" if expected[:1].isdigit() else ""
    after = r"(?!\d|,\d{3}|\.\d*[1-9])" if expected[-1:].isdigit() else ""
    return bool(re.search(before + re.escape(expected) + after, text))
