"""`backtest`: what today's graph or agent would have done on recorded runs."""

from __future__ import annotations

import json
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from agentgraph import Graph, GraphError, Run, Store, StoreError, load_run
from agentgraph.agent import Agent, AgentDeps, AgentState
from agentgraph.agent.threads import whole_history
from agentgraph.agent.window import Window
from agentgraph.api.forms import BaseJob, awaitable, blocking
from agentgraph.api.job import Job
from agentgraph.api.lookup import checked_store, id_of
from agentgraph.engine.executors import Executor
from agentgraph.engine.hooks import confined
from agentgraph.engine.signals import Halt
from agentgraph.journal.failure import Failure
from agentgraph.journal.storage import standalone_lines
from agentgraph.journal.summary import as_line, input_text, subject_of
from agentgraph.models.resolve import settled_auto
from agentgraph.replay.backtest import Backtest, Nested, Policy, untraced_refused
from agentgraph.replay.missing_deps import Absent
from agentgraph.stores.base import RunInfo
from agentgraph.support.functions import Function
from agentgraph.support.makers import Maker
from agentgraph.testing.cases import (
    Batch,
    MakeDeps,
    Score,
    Scorer,
    Subject,
    check_subject,
    maker_of,
)
from agentgraph.testing.report import Case, CaseReport, CaseResult
from agentgraph.tools.parameters import ArgumentError, as_shown, read_arguments
from agentgraph.tools.skills import Skills
from agentgraph.tools.tool import Tool
from agentgraph.view.actions import Json

T = TypeVar("T")
Recorded = Run[Any] | RunInfo | str


def _backtest(
    subject: Subject,
    runs: Iterable[Recorded],
    *,
    store: Store | None = None,
    make_deps: MakeDeps | None = None,
    live_reads: bool = False,
    reuse_replies: bool = False,
    ignore: Mapping[str, Collection[str]] = {},
    scorers: Mapping[str, Scorer] = {},
    trials: int = 1,
    concurrency: int = 4,
    max_cost: Decimal | float | None = None,
    progress: bool = True,
) -> BaseJob[CaseReport]:
    """Run a graph or an agent on what recorded runs were given, and report what it would have done.

    Models are live. No write ever runs: one that the recording has gets its result, and any other
    stops its case. Code outside effects does run. The other options are those of `run_cases`.

    Args:
        runs: Each a `Run`, or the `RunInfo`, id or key of one in `store`.
        live_reads: Make a `read_only` call that the recording lacks. Otherwise it stops its case.
        reuse_replies: Give a request that was recorded its reply, whatever the model is today.
        ignore: Arguments that may differ, by the name of the call, as in `{"email": ["body"]}`.
    """
    runner = Backtester(subject, store, make_deps, Policy(live_reads, reuse_replies, ignore))
    items = runner.checked(runs)
    return BacktestBatch([runner], items, scorers, trials, concurrency, max_cost, progress)


backtest, abacktest = blocking(_backtest), awaitable(_backtest)


@dataclass
class BacktestBatch(Batch):
    """A batch of recorded runs. Meanwhile, no run may write unless it is known not to be a case's."""

    runners: Sequence[Backtester]

    async def on(self, executor: Executor) -> CaseReport:
        first = self.runners[0]
        stores = {first.source, *(run.store for run in self.items if isinstance(run, Run))}
        with untraced_refused(first.policy, [s.backend for s in stores if s]) as refused:
            report = await super().on(_CaseExecutor(executor))
        report.refused.extend(refused)
        return report


class Backtester:
    """Tries one subject on recorded runs. `auto` is the model that "auto" stands for in its code."""

    store: Store | None = None  # each case's run has its own, since it keeps the recorded id

    def __init__(
        self,
        subject: Subject,
        source: Store | None,
        make_deps: MakeDeps | None,
        policy: Policy,
        auto: str | None = None,
    ) -> None:
        check_subject("backtest", subject)
        self._plan = subject.plan
        self.name = self._plan.shape.name
        self.source = checked_store(source) or getattr(subject, "store", None)
        self.policy = policy
        self._auto = auto or settled_auto.get()
        self._tools, self._spool = _Tools(), _Spool()
        self._roots: dict[str, str] = {}
        maker = maker_of(make_deps)
        if isinstance(subject, Graph):
            self._setup, self._deps = None, subject.deps_for(maker, absent=True)
        else:
            self._setup = subject.setup({"deps": maker, "display": "off"})
            self._todays = self._setup.first_state("", [], {}, durable=False)
        self._tools.learn(self._setup.deps if self._setup else self._deps)

    def checked(self, runs: Iterable[Recorded]) -> list[Run[Any] | str]:
        """Each run, or its id."""
        if isinstance(runs, str) or not isinstance(runs, Iterable):
            raise GraphError("backtest takes a list of runs, such as store.runs(limit=100).")
        found = [run.id if isinstance(run, RunInfo) else run for run in runs]
        if not found or not all(isinstance(run, Run | str) for run in found):
            raise GraphError("Give one or more runs, each as a Run, a RunInfo, an id or a key.")
        if self.source is None and not all(isinstance(run, Run) for run in found):
            raise GraphError("An id or a RunInfo does not say where its run is. Pass store=.")
        return found

    async def run(self, item: Any, executor: Executor, score: Score) -> CaseResult:
        id = item if isinstance(item, str) else item.id
        recorded: Run[Any] | None
        try:
            recorded, case = await executor.wait_for_store(partial(self._load, item))
        except StoreError as error:
            result = CaseResult(Case("", id=id), "unfinished", str(Failure.of(error)))
            recorded = run = None
        else:
            result, run = await self._try(recorded, case, executor)
        result.key, result.policy = id, self.policy
        result.load, result.load_recorded = lambda: run, lambda: recorded
        await score(result)
        if recorded:
            result.load_recorded = self._spool.keep(recorded)
        result.load = partial(self._reload, self._spool.keep(run)) if run else lambda: None
        return result

    def _load(self, item: Run[Any] | str) -> tuple[Run[Any], Case]:
        if isinstance(item, str):
            assert self.source is not None
            item = self.source.load(id_of(self._plan, item, self.source))
        top = item.record.top
        first = top.state_before(0)
        text = input_text(top.shape, first)
        query = subject_of(first) if text is None else as_line(text)
        return item, Case(query, tags=item.tags, group=item.thread or self._root(item), id=item.id)

    def _root(self, run: Run[Any]) -> str:
        """The first of the runs that this one follows or forks, which are no more apart than a thread's."""
        line, parent = [run.id], run.parent and run.parent.id
        while parent and parent not in self._roots and parent not in line:
            line.append(parent)
            parent = run.store.info(parent).parent if parent in run.store else None
        root = self._roots.get(parent or "", line[-1])
        self._roots |= dict.fromkeys(line[1:], root)
        return root

    async def _try(
        self, recorded: Run[Any], case: Case, executor: Executor
    ) -> tuple[CaseResult, Run[Any] | None]:
        hooks = Backtest(recorded, self._plan, self.policy, self._tools.copy())
        began, job, error = time.perf_counter(), None, None
        inside = confined.set(Nested(hooks, recorded.store.backend))
        auto = settled_auto.set(self._auto)
        try:
            job = await self._job(hooks, recorded.store, executor)
            await job.on(executor)
        except (Exception, Halt) as raised:
            error = raised.error if isinstance(raised, Halt) else raised
        finally:
            confined.reset(inside)
            settled_auto.reset(auto)
        run = job.run if job else None
        outcome, problem, change = hooks.verdict(run, error)
        result = CaseResult(
            case,
            outcome,
            problem,
            time.perf_counter() - began,
            actions=hooks.actions,
            recorded_actions=hooks.recorded_actions,
            change=change,
            steps=len(run.steps) if run else 0,
            tokens=sum(usage.total_tokens for usage in hooks.bill.by_model.values()),
            cost=hooks.bill.cost,
            recorded_cost=recorded.cost,
        )
        return result, self._setup.wrap(run) if run and self._setup else run

    async def _job(self, hooks: Backtest, store: Store, executor: Executor) -> Job:
        state, steps = hooks.first_state(), hooks.record.max_steps
        if (setup := self._setup) is None:
            return hooks.job(state, self._deps, steps)
        given = setup.given
        if given is None and setup.deps_type is not None:
            given = Absent(setup.deps_type, "deps")
        setup = replace(setup, given=given, deps=replace(setup.deps, objects={}))
        for name in ("tools", "functions", "structured", "max_iterations"):
            setattr(state, name, getattr(self._todays, name))
        # To get its recorded replies, a turn must leave out what it left out then.
        if not (self.policy.reuse_replies and setup.deps.limits.context_tokens):
            await _restore_history(state, store, executor)
        steps = max(steps, setup.max_iterations * len(self._plan.shape.nodes) + 1)
        return hooks.job(state, setup.live_deps(), steps)

    def _reload(self, load: Callable[[], Run[Any]]) -> Run[Any]:
        stored = load()
        run: Run[Any] = Run(stored.record, stored.store, self._plan.drafts.whole)
        return self._setup.wrap(run) if self._setup else run


class _CaseExecutor(Executor):
    """Waits for the store as the `caller`'s executor does."""

    def __init__(self, caller: Executor) -> None:
        super().__init__()
        self._caller = caller

    async def wait_for_store(self, fn: Callable[[], T]) -> T:
        return await self._caller.wait_for_store(fn)


async def _restore_history(state: AgentState, store: Store, executor: Executor) -> None:
    """Undo what the budget of its day cut from a turn's history, unless the earlier turns are gone."""
    with suppress(StoreError):
        if state.thread and state.thread.earlier:
            messages = await executor.wait_for_store(partial(whole_history, state, store))
            state.first += len(messages) - len(state.messages)
            state.messages, state.thread = messages, replace(state.thread, earlier=None)
        state.window = Window(used=state.window.used, estimated=state.window.estimated)


class _Tools:
    """Today's tools by name, at any depth. Several agents may each have one of a name."""

    def __init__(self) -> None:
        self._by_name: dict[str, tuple[Tool[..., Any], ...]] = {}
        self._agents: set[Agent[Any]] = set()

    def copy(self) -> _Tools:
        twin = _Tools()
        twin._by_name, twin._agents = dict(self._by_name), set(self._agents)
        return twin

    def learn(self, deps: Any) -> None:
        deps = deps.template if isinstance(deps, Maker) else deps
        for tool in deps.every_tool().values() if isinstance(deps, AgentDeps) else ():
            known = self._by_name.get(tool.name, ())
            if all(other.fn != tool.fn for other in known):
                self._by_name[tool.name] = (*known, tool)
            below = getattr(tool.fn, "delegates_to", None)
            if isinstance(below, Agent) and below not in self._agents:
                self._agents.add(below)
                self.learn(below.setup().deps)

    def only_reads(self, name: str) -> bool:
        return name in self._by_name and all(tool.read_only for tool in self._by_name[name])

    def runs_alone(self, name: str) -> bool:
        return any(not (tool.read_only or tool.parallel) for tool in self._by_name.get(name, ()))

    def is_prompt(self, function: Function) -> bool:
        return type(getattr(function, "__self__", None)) is Skills

    def filled(self, name: str, arguments: Json) -> Json:
        tools = self._by_name.get(name, ())
        if tools and all(tool.spec.parameters == tools[0].spec.parameters for tool in tools):
            with suppress(ArgumentError):
                return as_shown(
                    read_arguments(json.dumps(arguments), tools[0].parameters, False)[0]
                )
        return arguments


class _Spool:
    """Keeps journals out of memory, in a file that has no name and goes with the report."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def keep(self, run: Run[Any]) -> Callable[[], Run[Any]]:
        """Write a run, and give the function that reads it back."""
        content = b"\n".join(standalone_lines(run.record))
        with self._lock:
            return partial(self._read, self._file.seek(0, 2), self._file.write(content))

    def _read(self, start: int, size: int) -> Run[Any]:
        with self._lock, tempfile.TemporaryDirectory() as folder:
            self._file.seek(start)
            (path := Path(folder, "run.jsonl")).write_bytes(self._file.read(size))
            return load_run(path)
