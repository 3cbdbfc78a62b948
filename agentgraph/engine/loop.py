"""The step loop: visits to nodes, their retries, and the children that they call."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from agentgraph.engine.attempt import Attempt
from agentgraph.engine.context import Context
from agentgraph.engine.deps import Secrets
from agentgraph.engine.drift import catch_up, earlier_child
from agentgraph.engine.effects import CutOffError
from agentgraph.engine.hooks import NO_HOOKS
from agentgraph.engine.nesting import Place, inside
from agentgraph.engine.session import Session
from agentgraph.engine.signals import Halt, Pause, Signal, Stop, Suspend
from agentgraph.engine.waits import pause_before, verdict_on
from agentgraph.errors import AgentGraphError, DriftError, GraphError, StepLimitError
from agentgraph.graph.nodes import label_value
from agentgraph.graph.plan import Node, Plan
from agentgraph.graph.shape import Edge
from agentgraph.journal.events import Aside, AttemptFailed, ChildStarted, RunStopped, StepFinished
from agentgraph.journal.failure import Failure
from agentgraph.journal.rules import Ahead, Call, recorded_calls
from agentgraph.journal.steps import Scope, Step
from agentgraph.state.patch import Patch, whole
from agentgraph.stores.base import UnreachableError
from agentgraph.stores.loading import place_for_snapshot, save_snapshot
from agentgraph.support.context_vars import restore
from agentgraph.support.makers import ManagedDeps, passed_down
from agentgraph.support.read_only import reader
from agentgraph.support.secrets import in_deps, redact
from agentgraph.support.text import shorten

T = TypeVar("T")
MAX_NESTING = 20
# Called with every finished step in this process. Edge coverage listens here.
step_observers: list[Callable[[Plan, StepFinished], None]] = []


async def run(session: Session, plan: Plan, state: Any, deps: Any) -> None:
    """Advance the run until it stops, and journal how. Raises the error of one that fails."""
    error: Exception | None = None
    stopped: RunStopped | None
    session.keep_progress(plan.needs_loop)
    session.managed = deps if isinstance(deps, ManagedDeps) else None
    # A run that a listener or a leftover task starts has the context of a run that it is no part of.
    foreign = () if session.starter else (reader, passed_down)
    lifted = [variable.set(None) for variable in foreign if variable.get()]
    try:
        try:
            await (session.flush_soon() if session.was_queued else session.flush())
            state = await _advance(session, plan, session.record.top, state, deps)
            stopped = RunStopped(status="done")
        except Pause as pause:
            stopped = _stop_at(session, pause.waiting)
            await _leave_snapshot(session)
        except Suspend:
            stopped = None
            await _leave_snapshot(session)
        except Stop:
            stopped = RunStopped(status="cancelled")
            if session.is_cut_off:  # or the code that started it would take half a job for a whole
                error = CutOffError(reason="the call that started this run was cancelled")
        except (Halt, Exception) as raised:
            error = raised.error if isinstance(raised, Halt) else raised
            stopped = RunStopped(status="failed", error=Failure.of(error))
            if isinstance(raised, Halt) and raised.waiting:
                stopped = _stop_at(session, raised.waiting)
            elif isinstance(raised, Halt) and isinstance(error, UnreachableError):
                stopped = None
        if stopped:
            session.add(stopped)
        try:
            await session.flush(sync=True)
        except Halt as halt:
            error = halt.error if error is None else error
    except BaseException as interruption:
        await session.abandon(interruption)
        raise
    finally:
        for token in lifted:
            restore(token.var, token)
        if session.progress:
            session.progress.close()
    if error is not None:
        raise error
    if session.record.status == "done":
        session.keep_turn(state)


def _stop_at(session: Session, waiting: list[str]) -> RunStopped:
    is_paused = any(session.record.questions[id].is_for_a_person for id in waiting)
    return RunStopped(
        status="paused" if is_paused else "waiting", waiting=list(dict.fromkeys(waiting))
    )


async def _leave_snapshot(session: Session) -> None:
    """Save a snapshot if one is due. A failure is ignored: the next owner then reads more events."""

    def save(seq: int) -> None:
        with suppress(AgentGraphError, ValueError, LookupError):
            session.writer.store()
            save_snapshot(session.backend, session.record, session.writer.token, seq)

    if seq := place_for_snapshot(session.record):
        await session.use_store(partial(save, seq))


def _advance(session: Session, plan: Plan, scope: Scope, state: Any, deps: Any) -> Awaitable[Any]:
    """Take steps until `scope` reaches END, and give the last state."""

    def take_steps(deps: Any) -> Awaitable[Any]:
        return _Steps(session, plan, scope, deps).take_all(state)

    if isinstance(deps, ManagedDeps):
        return deps.around(session, partial(session.spent, scope.address), take_steps)
    return take_steps(deps)


class _Steps:
    """The steps of one graph in a run: its own, or a child's."""

    __slots__ = ("_arrived_by", "_attempt", "_deps", "_plan", "_scope", "_session")

    def __init__(self, session: Session, plan: Plan, scope: Scope, deps: Any) -> None:
        self._session = session
        self._plan = plan
        self._scope = scope
        self._deps = deps
        self._arrived_by = scope.arrived_by.rebuild() if scope.arrived_by else None  # `ctx.error`
        self._attempt: Attempt | None = None  # the present visit's last, if its node takes `ctx`

    async def take_all(self, state: Any) -> Any:
        """Go from `state` to END. Meanwhile, a node's code can find its run and the deps' secrets."""
        token = inside.set(place := Place("", self._session, self._scope.address))
        watched = None if self._deps is None else in_deps.set(secrets := Secrets(self._deps))
        try:
            return await self._loop(state, place)
        except BaseException as raised:
            place.is_cut_off = not isinstance(raised, Exception | Signal)
            if watched and isinstance(raised, Halt | Exception):
                secrets.mark(raised.error if isinstance(raised, Halt) else raised)
            raise
        finally:
            place.is_running = False
            restore(inside, token)
            if watched:
                restore(in_deps, watched)

    async def _loop(self, state: Any, place: Place) -> Any:
        session, plan, scope = self._session, self._plan, self._scope
        record, drafts, executor = session.record, plan.drafts, session.executor
        hooks = None if session.hooks is NO_HOOKS else session.hooks
        breakpoints = (
            () if scope.number else [scope.renamed.get(n, n) for n in record.start.pause_before]
        )
        # Without `ctx`, nobody can see or cancel such a run before it stops and stores its steps.
        is_unseen = session.is_private and not (
            plan.takes_context or scope.number or executor.listeners or session.starter
        )
        while step := scope.current:
            session.check()
            node = plan.nodes[step.node]
            if hooks:
                hooks.entering(scope, step, node.options.fn)
            uncounted = 0 if hooks and hooks.counts_every_step else scope.counted_from
            if step.index - uncounted >= record.max_steps:
                raise StepLimitError(
                    f"Run {session.run_id} reached max_steps={record.max_steps} before "
                    f"{step.node}. Look for a loop that never ends, or raise max_steps."
                )
            if breakpoints and step.node in breakpoints:
                state = await pause_before(session, plan, scope, step, state)
            if not node.takes_context and len(record.events) > step.events:
                _refuse_unread_answer(step, recorded_calls(step.activity))  # it may have had a ctx
            before, place.node, self._attempt = state, step.node, None
            try:
                visit = self._try if node.options.retry is None else self._retry
                label, state, patch = await visit(node, step, before)
                edge, error = _edge_for(node, label), None
            except Exception as raised:
                if not (way_out := self._error_edge(node, raised)):
                    raise
                edge, error, patch = way_out, raised, []
            finally:
                if session.model_calls:
                    session.add_model_calls(place, scope.number)
            if (attempt := self._attempt) and attempt.ahead and not attempt.has_failed_branch:
                _refuse_unread_answer(step, attempt.ahead, error)
            event = StepFinished(
                scope=scope.number,
                node=step.node,
                edge=edge.label,
                target=edge.target,
                patch=patch,
                error=None if error is None else Failure.of(error),
                details=drafts.detail_changes(before, state, scope.details)
                if drafts.detailed
                else None,
            )
            session.add(event)
            self._arrived_by = error
            if not is_unseen:
                await session.flush_soon()
            if hooks:
                hooks.left(scope, step)
            for observer in step_observers:
                observer(plan, event)
            if edge.target or not scope.number:  # a child's result must not fall behind later ones
                executor.steps_left -= 1
                if not executor.steps_left:
                    await executor.between_steps()
        return state

    async def _try(self, node: Node, step: Step, state: Any) -> tuple[Any, Any, Patch]:
        """Run a node on a fresh draft, and return its label, state and patch."""
        session, drafts, fn = self._session, self._plan.drafts, node.options.fn
        attempt = rehearsal = None
        work: Awaitable[Any] | None = None
        while True:
            draft = drafts.draft(state)
            if node.takes_context:
                attempt = self._attempt = Attempt(session, self._scope, step, self._deps, rehearsal)
                ctx: Context[Any] = Context(attempt, self._plan, self._arrived_by, _call_child)
                work = attempt.run(fn(draft, ctx))
            elif node.is_async:
                work = fn(draft)
            elif node.may_block and not session.executor.is_inline:
                work = session.executor.call(partial(fn, draft))
            try:
                if work is None:
                    label = fn(draft)
                else:
                    label = await (
                        work if node.options.timeout is None else _within_timeout(node, work)
                    )
                state, patch = drafts.commit(state, self._scope.state, draft)
                return label, state, patch
            except Pause:
                if attempt and attempt.has_stale_key:
                    continue
                if rehearsal or not (attempt and attempt.is_rehearsal):
                    raise
                rehearsal = attempt

    async def _retry(self, node: Node, step: Step, before: Any) -> tuple[Any, Any, Patch]:
        """Run `_try` under the node's retry policy, which sees the label as the result."""
        assert node.options.retry is not None
        session, state, patch = self._session, before, Patch()

        async def one_try() -> Any:
            nonlocal state, patch
            state, patch = before, []
            label, state, patch = await self._try(node, step, before)
            return label

        async def retrying(error: Exception) -> None:
            self._add_failure(error, retrying=True)
            await session.flush()
            session.check()

        label = await session.retry(node.options.retry, one_try, retrying, step.activity.spent)
        return label, state, patch

    def _error_edge(self, node: Node, error: Exception) -> Edge | None:
        """The edge that `error` takes. With none, the node has failed, and that is journaled."""
        self._session.check()  # the error may be that of a nested run, which a cancel stopped
        if not (edge := node.edge_for_error(error)):
            self._add_failure(error, retrying=False)
            with suppress(AttributeError):  # a frozen exception
                error.add_note(f"in node {node.options.name!r} of run {self._session.run_id}")
        return edge

    def _add_failure(self, error: Exception, retrying: bool) -> None:
        culprits = self._attempt.culprits(error) if self._attempt else []
        failure, scope = Failure.of(error), self._scope.number
        self._session.add(
            AttemptFailed(scope=scope, error=failure, retrying=retrying, culprits=culprits)
        )


async def _within_timeout(node: Node, work: Awaitable[T]) -> T:
    try:
        async with asyncio.timeout(seconds := node.options.timeout) as deadline:
            return await work
    except TimeoutError as error:
        if deadline.expired():
            error.args = (f"{node.options.name} took longer than its timeout of {seconds} s",)
        raise


def _edge_for(node: Node, label: Any) -> Edge:
    if label is not None and type(label) is not str:
        label = label_value(label)
    if (label is None or isinstance(label, str)) and label in node.edges:
        return node.edges[label]
    if isinstance(label, Coroutine):
        label.close()
        problem = "a coroutine. Await it, in an `async def`."
    else:
        problem = (
            f"{shorten(redact(repr(label)), 80)}, which has no edge. A node edits its state in place "
            f"and returns one of its labels: {', '.join(map(repr, node.edges))}."
        )
    raise Halt(GraphError(f"{node.options.name} returned {problem}"))


def _refuse_unread_answer(step: Step, ahead: Ahead, error: Exception | None = None) -> None:
    for label in filter(ahead.get, ahead):
        how = "ends" if error is None else f"raises {Failure.of(error).name}"
        raise Halt(
            DriftError(
                f"{step.node} now {how} without coming to {label}, so a person's answer would be "
                "ignored. Undo the change in its code or deps and recover the run, or else cancel it."
            )
        )


async def _call_child(
    attempt: Attempt, key: str, plan: Plan, given: Any, deps: Any, quiet: bool, aside: Aside
) -> Any:
    """Run a child graph, from where it was if it began earlier, and return its final state."""
    session, codec = attempt.session, plan.drafts.whole
    if len(attempt.scope.address) >= MAX_NESTING:
        attempt.misuse(
            f"calls graphs more than {MAX_NESTING} deep. End the recursion sooner, or loop."
        )
    session.executor.steps_left -= 1
    if not session.executor.steps_left:
        await session.executor.between_steps()
    state, document = plan.drafts.adopt(given)
    try:
        same = attempt.step.activity.children.get(key)
        if scope := earlier_child(same, plan, given, state, session.run_id) if same else None:
            state, change = catch_up(plan, scope, session.run_id, deps)
            if change:
                session.add(change)
    except DriftError as error:
        raise Halt(error) from None
    call = Call("call", key, plan.shape.name, str(scope.number) if scope else "", document, codec)
    verdict, found = await verdict_on(attempt, call, aside)
    if verdict == "ask":
        return found
    if scope is None:
        number = len(session.record.scopes)
        first_use = session.shapes.setdefault(id(plan.shape), (number, plan.shape))[0]
        shape = plan.shape if first_use == number else first_use
        attempt.add(
            ChildStarted(
                key=key,
                child=number,
                shape=shape,
                patch=whole(document),
                aside=aside,
                details=codec.details(state) or None,
            )
        )
        scope = session.record.scopes[number]
        await session.flush_soon()
    if quiet or attempt.scope.number in session.muted:
        session.muted.add(scope.number)
    try:
        return await _advance(session, plan, scope, state, deps)
    finally:
        session.issued_keys.pop(scope.number, None)
