"""The job of each verb. Most say only how they open their run: by creating it, or by claiming it."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from agentgraph.api.forms import BaseJob
from agentgraph.api.job import Job, Opening, refuse_backtest
from agentgraph.api.lookup import (
    checked_store,
    default_store,
    first_stored,
    id_of,
    ids_for,
    refuse_other_input,
    remember,
    store_of,
)
from agentgraph.api.run import Run, RunRef
from agentgraph.api.store import Store, checked_tags
from agentgraph.engine.answers import answer_events, too_late, withdrawn
from agentgraph.engine.drift import carry_over, name_today, preview
from agentgraph.engine.executors import Executor
from agentgraph.engine.hooks import NO_HOOKS, Hooks
from agentgraph.engine.session import Session
from agentgraph.errors import AnswerError, ConflictError, DriftError, GraphError
from agentgraph.graph.checks import behind
from agentgraph.graph.plan import Plan
from agentgraph.journal.events import Parent, QuestionAnswered, RunStarted, Turn
from agentgraph.journal.failure import Failure
from agentgraph.journal.fold import Inheritance, Record
from agentgraph.journal.steps import Step
from agentgraph.state.commit import drafts_for
from agentgraph.state.patch import Patch, diff, whole
from agentgraph.state.state import S
from agentgraph.stores.base import Query
from agentgraph.stores.last_turns import finished_turn
from agentgraph.stores.live_status import watch
from agentgraph.stores.loading import check_still_stored, load_recent, load_record
from agentgraph.support.functions import Function
from agentgraph.support.text import checked_name

DEFAULT_MAX_STEPS = 10_000


def start(
    plan: Plan,
    given: Any,
    deps: Any,
    store: Store | None,
    max_steps: int = DEFAULT_MAX_STEPS,
    after: RunRef | None = None,
    *,
    key: str | None = None,
    tags: Mapping[str, str] | None = None,
    pause_before: Iterable[Function | str] = (),
    turn: Turn | None = None,
    node: str | None = None,
    error: Failure | None = None,
    run_id: str | None = None,
    nonce: str | None = None,
    hooks: Hooks = NO_HOOKS,
) -> Job:
    """Start a run on the state `given`, at `node` or the first. If `key` is in use, give that run."""
    _check_limit(max_steps)
    # A turn that follows one which ended in this process is, like a step, a change of that state.
    before = after.recent if isinstance(after, Run) and after.store is store else None
    cached = before.cached if before and before.status == "done" else None
    if before and cached and type(cached.state) is type(given) is plan.drafts.cls:
        state, patch = plan.drafts.commit(cached.state, before.top.state, given)
        document = None
    else:
        (state, document), patch = plan.drafts.adopt(given), []
    own_tags = None if tags is None else checked_tags(tags)
    breakpoints = _breakpoints(plan, pause_before) if pause_before else ()
    store = checked_store(store) if after is None else store_of(plan, after, store)
    ids = [] if key is None else ids_for(plan, checked_name(key, "A key"))

    async def open_by_key(session: Session, store: Store) -> bool:
        found = await session.use_store(partial(first_stored, ids, store))
        if found:
            session.run_id, session.record = found, await session.load(found)
            first = await _from_the_start(session, session.record, 1)
            refuse_other_input(plan, first, given, own_tags)
        return bool(found)

    async def opening(job: Job, session: Session) -> Any:
        if ids and await open_by_key(session, job.store):
            return None
        session.is_private = store is None and not ids
        parent, inherited, run_tags = None, Inheritance(), own_tags or {}
        shape_from = None
        if after is not None:
            earlier = await _record_of(job, session, after)
            parent, inherited = (
                Parent(earlier.id, len(earlier.events), "after"),
                earlier.inheritance(),
            )
            run_tags = earlier.start.tags if own_tags is None else own_tags
            if (then := earlier.start.shape) == plan.shape and then.summary == plan.shape.summary:
                shape_from = earlier.start.shape_from or earlier.id
            if earlier.cached:
                session.latest_arguments = dict(earlier.cached.arguments)
        try:
            return await _create(
                job,
                session,
                state,
                inherited,
                patch=patch if document is None else _first_patch(inherited, document),
                shape_from=shape_from,
                node=node or plan.shape.nodes[0],
                max_steps=max_steps,
                parent=parent,
                key=key,
                tags=run_tags,
                pause_before=breakpoints,
                turn=turn,
                error=error,
                nonce=hooks.new_id() if ids else nonce,
            )
        except ConflictError:
            if ids and await open_by_key(session, job.store):  # another caller was just ahead
                return None
            raise

    id = run_id or (ids[0] if ids else hooks.new_id())
    job = Job(plan, deps, store or default_store(plan, ids), id, opening, hooks)
    if run_id is None:
        remember(id, job.store)
    return job


async def _create(
    job: Job, session: Session, state: Any, inherited: Inheritance, **fields: Any
) -> Any:
    """Store a new run, and give its `state` back. `fields` are those of `RunStarted`."""
    event = RunStarted(
        shape=job.plan.shape,
        details=job.plan.drafts.whole.details(state) or None,
        is_backtest=session.hooks.is_backtest,
        **fields,
    )
    await job.make_deps(session, event.tags)
    await session.create(event, inherited)
    return state


def _first_patch(inherited: Inheritance, document: Any) -> Patch:
    """A run's first state, as far as it differs from what the run inherits."""
    return list(diff(inherited.state, document, [])) if inherited.state else whole(document)


def _breakpoints(plan: Plan, nodes: Iterable[Function | str]) -> tuple[str, ...]:
    return tuple(map(plan.name_of, [nodes] if isinstance(nodes, str) or callable(nodes) else nodes))


async def _record_of(job: Job, session: Session, run: RunRef) -> Record:
    """A run's record, which is read from the store unless the caller's `Run` is sure to match it."""
    at_hand = run.recent if isinstance(run, Run) and run.store is job.store else None
    if at_hand and at_hand.status == "done" and not at_hand.previews:
        if at_hand.start.key:
            await session.use_store(partial(check_still_stored, session.backend, at_hand))
        return at_hand
    return await session.load(await _find(job, session, run))


async def _from_the_start(session: Session, record: Record, stop: int | None = None) -> Record:
    """A record that has at least the first `stop` events of `record`'s run, or else all of them."""
    if not record.skipped:
        return record
    return await session.use_store(partial(load_record, session.backend, record.id, stop))


async def _find(job: Job, session: Session, run: RunRef) -> str:
    if isinstance(run, Run):
        return run.id
    return await session.use_store(lambda: id_of(job.plan, run, job.store))


def _on_stored(plan: Plan, run: RunRef, deps: Any, store: Store | None, opening: Opening) -> Job:
    """A job on a stored run, whose `opening` finds that run's id in `session.run_id`."""

    async def find_and_open(job: Job, session: Session) -> Any:
        session.run_id = await _find(job, session, run)
        return await opening(job, session)

    return Job(plan, deps, store_of(plan, run, store), "", find_and_open)


def _check_limit(max_steps: int) -> None:
    if type(max_steps) is not int or max_steps < 1:
        raise GraphError(f"max_steps must be a positive integer, not {max_steps!r}.")


def resume(
    plan: Plan,
    run: RunRef,
    answers: Mapping[str, Any],
    by: str | None,
    deps: Any,
    store: Store | None,
) -> Job:
    """Go on with a paused run. If an answer is late, the run goes on without it, and that is raised."""

    async def opening(job: Job, session: Session) -> Any:
        events, late = await claim_to_answer(session, answers, by)
        asked = session.record.questions

        def refusal(record: Record) -> ConflictError | None:
            # If the run was woken again since, its snapshot may have left these questions behind.
            questions = (record.questions.get(event.id, asked[event.id]) for event in events)
            return late or next((withdrawn(q) for q in questions if q.lost_race), None)

        job.refusal = refusal
        return await job.go_on(session, *events)

    return _on_stored(plan, run, deps, store, opening)


async def claim_to_answer(
    session: Session, answers: Mapping[str, Any], by: str | None
) -> tuple[list[QuestionAnswered], ConflictError | None]:
    """Claim a paused run. Gives the events of the answers, and the error for any that came too late."""
    await session.claim()
    record, ids = session.record, answers if isinstance(answers, Mapping) else ()
    if any(id not in record.questions for id in ids):  # to say what became of an old question
        record = await _from_the_start(session, record)
    if record.status != "paused":
        for question in map(record.questions.get, ids):
            if question and question.expired:
                raise too_late(question)
            if question and question.lost_race:
                raise withdrawn(question)
        status: str = record.status
        if status == "running":
            (info,) = await session.use_store(partial(session.backend.runs, Query(id=record.id)))
            status = replace(info, owned=False).standing  # as it was before this claim
        advice = {
            "done": "",
            "waiting": " Use send or wait.",
            "queued": " Answer again once a worker has taken it up, or else use recover.",
        }.get(status, " Use recover.")
        raise ConflictError(f"Run {record.id} is {status}, not paused.{advice}")
    return answer_events(record, answers, by, session.hooks.now())


def recover(plan: Plan, run: RunRef, max_steps: int | None, deps: Any, store: Store | None) -> Job:
    """Go on with a run that crashed, failed or was cancelled."""

    async def opening(job: Job, session: Session) -> Any:
        await claim_to_recover(session, max_steps)
        return await job.go_on(session, max_steps=max_steps)

    return _on_stored(plan, run, deps, store, opening)


async def claim_to_recover(session: Session, max_steps: int | None) -> None:
    """Claim a run that can be recovered. Any other is refused, with the verb to use in its place."""
    if max_steps is not None:
        _check_limit(max_steps)
    await session.claim()
    if session.record.is_closed:
        why = "its thread has moved on" if session.record.start.turn else "it was stopped for good"
        raise ConflictError(
            f"Run {session.run_id} cannot be recovered, since {why}. Fork it instead."
        )
    advice = {
        "paused": " Answer its questions with resume.",
        "waiting": " Use send or wait.",
        "done": "",
    }
    if (status := session.record.status) in advice:
        raise ConflictError(
            f"Run {session.run_id} is {status}, so there is nothing to recover.{advice[status]}"
        )


def send(
    plan: Plan, run: RunRef, name: str, value: Any, key: str | None, deps: Any, store: Store | None
) -> Job:
    """Store an event, and go on with the run if that wakes it."""

    async def opening(job: Job, session: Session) -> Any:
        sent = await session.use_store(
            lambda: job.store.send(session.run_id, name, value, idempotency_key=key)
        )

        def rejection(record: Record) -> AnswerError | None:
            if reason := record.mailbox.rejected.get((name, sent)):
                return AnswerError(f"Run {record.id} cannot take this {name!r} event: {reason}.")
            return None

        job.refusal = rejection
        return await job.wake(session)

    return _on_stored(plan, run, deps, store, opening)


def wake(plan: Plan, run: RunRef, deps: Any, store: Store | None) -> Job:
    """Go on with a run if it is due, or is running with no owner."""
    return _on_stored(plan, run, deps, store, Job.wake)


def fork(
    plan: Plan, run: RunRef, at: int, changes: Mapping[str, Any], deps: Any, store: Store | None
) -> Job:
    """A new run that begins where step `at` of another began."""

    async def opening(job: Job, session: Session) -> Any:
        parent_id = await _find(job, session, run)
        parent = await session.use_store(partial(load_record, session.backend, parent_id))
        refuse_backtest(parent, session)
        step = _fork_point(plan, parent, at)
        record = parent.after(step.events)
        stored, _, _ = carry_over(
            plan, record.top.shape, record.top.state, parent_id, record.top.details
        )
        state, document = plan.drafts.adopt({**dict(stored), **changes})
        return await _create(
            job,
            session,
            state,
            inherited := record.inheritance(),
            patch=_first_patch(inherited, document),
            node=step.node,
            max_steps=parent.max_steps,
            parent=Parent(parent_id, step.events, "fork", step.index),
            tags=record.start.tags,
            error=record.top.arrived_by,
        )

    job = Job(plan, deps, store_of(plan, run, store), NO_HOOKS.new_id(), opening)
    remember(job.run_id, job.store)
    return job


def fork_points(record: Record, at: int) -> list[Step]:
    """Step `at` and those before it, the latest first."""
    visits = record.top.visits
    if type(at) is not int or not -len(visits) <= at < len(visits):
        raise GraphError(
            f"Run {record.id} has no step {at!r}. Give a number from 0 to {len(visits) - 1}."
        )
    return visits[visits[at].index :: -1]


def _fork_point(plan: Plan, record: Record, at: int) -> Step:
    """Step `at`, or the last one before it that is not already past a guard's edge."""
    steps = fork_points(record, at)
    _, _, renamed = carry_over(plan, record.top.shape, record.top.state, record.id)
    guarded = {node for guard in plan.shape.guards for node in behind(plan.shape, guard)}
    for step in steps:
        name = name_today(record.top, step.node, renamed)
        if name in plan.nodes and name not in guarded:
            return replace(step, node=name)
    raise DriftError(
        f"Run {record.id} has no step before its guards to fork from. Start a new run."
    )


def load(plan: Plan, run: RunRef, deps: Any, store: Store | None) -> Run[Any]:
    """A stored run with its typed state. `DriftError` if this code and deps could not go on with it."""
    store = store_of(plan, run, store)
    record = load_recent(store.backend, id_of(plan, run, store))
    preview(plan, record, deps)
    return Run(record, store, plan.drafts.whole)


def load_turn(store: Store, id: str) -> Run[Any]:
    """A stored turn, only to be read. One that this process has just finished is at hand."""
    kept = finished_turn(store.backend, id)
    return Run(kept, store) if kept else store.load(id)


def draft_left_by(run: Run[Any], cls: type[S]) -> S | None:
    """A copy of a turn's state, if this process has it at hand as a `cls`."""
    if (cached := run.recent.cached) is None or type(cached.state) is not cls:
        return None
    draft: S = drafts_for(cls).draft(cached.state)
    return draft


class Wait(BaseJob[Run[Any]]):
    """Wakes a run whenever it is due, until it is done or needs a person."""

    def __init__(
        self, plan: Plan, run: RunRef, timeout: float | None, deps: Any, store: Store | None
    ) -> None:
        self._plan = plan
        self._ref = run
        self._timeout = timeout
        self._deps = deps
        self._store = store_of(plan, run, store)
        self._run: Run[Any] | None = None
        self._waking: Job | None = None

    @property
    def run(self) -> Run[Any] | None:
        return self._waking.run if self._waking else self._run

    async def on(self, executor: Executor) -> Run[Any]:
        plan, deps, store = self._plan, self._deps, self._store
        id = await executor.wait_for_store(partial(id_of, plan, self._ref, store))
        looks = watch(partial(store.info, id), self._timeout)
        while (seconds := await executor.wait_for_store(partial(next, looks, None))) is not None:
            if seconds:
                await asyncio.sleep(seconds)
            else:
                self._waking = wake(plan, self._ref, deps, store)
                await self._waking.on(executor)
                self._waking = None
        self._run = await executor.wait_for_store(partial(load, plan, id, deps, store))
        return self._run
