"""The fold: all that is known of a run follows from its events, applied in order."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from math import inf
from typing import Any, NamedTuple

from agentgraph.journal import events as ev
from agentgraph.journal.failure import Failure
from agentgraph.journal.mailbox import Mailbox
from agentgraph.journal.outcomes import worst
from agentgraph.journal.steps import (
    Activity,
    Address,
    Effect,
    Mark,
    Question,
    Scope,
    Step,
    label_of,
)
from agentgraph.journal.suspects import Site, Suspects, site_of
from agentgraph.journal.usage import Bill, Charge, Spent, Usage, total_cost
from agentgraph.state.copying import clone
from agentgraph.state.details import surviving
from agentgraph.state.patch import apply, whole

_NO_USAGE = Usage()
_CHANGES_OF_STATE = ("run_started", "step_finished", "code_changed", "state_changed")


@dataclass(slots=True)
class Inheritance:
    """What a run's first patches build on: its parent's state and last effect arguments."""

    state: dict[str, Any] = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)

    def absorb(self, events: Iterable[dict[str, Any]]) -> None:
        """Move past the events of one more ancestor, given as JSON that it may keep and edit."""
        for event in events:
            if (kind := event["kind"]) == "effect_started":
                series, patch = event["series"], event["arguments"]
                self.arguments[series] = apply(self.arguments.get(series), patch, copy=_as_it_is)
            elif kind in _CHANGES_OF_STATE and not event["scope"]:
                self.state = apply(self.state, event["patch"], copy=_as_it_is)


def _as_it_is(value: Any) -> Any:
    return value


class Cached(NamedTuple):
    """The state and the last effect arguments of a turn that this process has queued or finished.

    Later turns share their unchanged parts, which need not be validated, compared or hashed again.
    """

    state: Any
    arguments: dict[str, Any]


class Record:
    """A run as far as its events go.

    One that began from a snapshot has `skipped` events. It has all that it takes to go on, but
    lacks their questions, and its lists of events, steps and scopes are `Sparse`.
    """

    def __init__(self, start: ev.RunStarted, inherited: Inheritance) -> None:
        self.id = start.run_id
        self.start = start
        self.inherited = inherited
        self.events: list[ev.Stored] = [start]
        self.skipped = 0
        self.status: ev.Status = "running"
        self.error: Failure | None = None
        self.usage = _NO_USAGE
        self.bill = Bill()
        self._spent: dict[Address, Spent] = {}  # by each child, with those below it
        self.max_steps = start.max_steps
        self.waiting: dict[str, None] = {}  # the ids of questions, in order
        self.questions: dict[str, Question] = {}
        self.mailbox = Mailbox()
        self.is_in_line = bool(start.turn and start.turn.in_line)
        self.is_closed = False
        self.went_on_at = start.at
        self._woken_by = 0  # the `seq` of the last answer, event that was read, or deadline
        # What it inherits is shared with its parent, and copied only as far as it is edited.
        self._copied = set[int]() if inherited.state or inherited.arguments else None
        self._cached: tuple[int, Cached | None] = 0, None
        self.arguments: dict[str, Any] = dict(inherited.arguments)
        self._last_effects: dict[str, Any] = dict(inherited.arguments)
        self.top = Scope(
            start.shape,
            apply(inherited.state or {}, start.patch, self._copied),
            Step(0, start.node, start.at, 1),
            prologues={0: start.patch},
            base=inherited.state,
            arrived_by=start.error,
        )
        if start.details:
            self.top.change_details(whole(start.details))
        self.scopes = [self.top]
        self.previews: list[ev.CodeChanged] = []
        self.suspects = Suspects(start.format)

    @property
    def cached(self) -> Cached | None:
        """What this process keeps of it as objects, unless it has taken events since."""
        return self._cached[1] if self._cached[0] == len(self.events) else None

    @cached.setter
    def cached(self, cached: Cached | None) -> None:
        self._cached = len(self.events), cached

    @property
    def waits(self) -> list[Question]:
        """The questions that it has stopped at."""
        return [self.questions[id] for id in self.waiting]

    @property
    def wakes_at(self) -> float | None:
        """The first of their deadlines."""
        return min((q.deadline for q in self.waits if q.deadline is not None), default=None)

    @property
    def is_finished(self) -> bool:
        """Whether it is done, or someone gave it up. One that Ctrl-C cancelled has an error."""
        is_given_up = self.status == "cancelled" and self.error is None
        return self.status == "done" or is_given_up or self.is_closed

    @property
    def is_at_limit(self) -> bool:
        """Whether its graph, or a child in the visit under way, has taken `max_steps` in a row."""
        return any(
            scope.current and scope.current.index - scope.counted_from >= self.max_steps
            for scope in self.scopes_of_visit()
        )

    def scopes_of_visit(self) -> list[Scope]:
        """The run's own scope and all within the visit under way, each caller before its children."""
        children = self.top.current.children if self.top.current else ()
        return [self.top, *(scope for child in children for scope in child.walk())]

    def is_due(self, now: float) -> bool:
        """Whether the clock or an event lets it go on."""
        return any(q.is_overdue(now) or self.mailbox.next_for(q) for q in self.waits)

    def after(self, events: int) -> "Record":
        """The run as it was after its first `events` events."""
        assert not self.skipped
        earlier = Record(self.start, self.inherited)
        for event in self.events[1:events]:
            earlier.apply(event)
        return earlier

    def inheritance(self) -> Inheritance:
        """What a run that follows this one inherits. This record must take no more events."""
        return Inheritance(self.top.state, self.arguments)

    def apply(self, event: ev.Stored) -> None:
        """Take in the next event."""
        self.events.append(event)
        scope = self.scopes[event.scope]
        if type(event) is ev.StepFinished:  # the commonest by far, and a class pattern is slow
            self._finish_step(scope, event)
            return
        match event:
            case ev.RunStopped():
                self.status, self.error = event.status, event.error
                self.waiting = dict.fromkeys(event.waiting)
                self.is_closed = event.for_good
            case ev.RunResumed():
                self._resume(event)
            case ev.CodeChanged():
                self._change_code(scope, event)
            case ev.QuestionAnswered():
                question = self.questions[event.id]
                question.answer, question.answered_by = event.answer, event.by
                question.answered_at, question.details = event.at, event.details
                question.ended, question.event_number = event.seq, event.event
                self.waiting.pop(event.id, None)
                self._woken_by = event.seq
                if event.event is not None:
                    self.mailbox.take(event.event)
            case ev.DeadlinePassed():
                question = self.questions[event.id]
                question.expired, question.ended = True, event.seq
                question.failed_at = None if question.waits_for == "clock" else event.seq
                self._woken_by = event.seq
            case ev.EventReceived():
                self.mailbox.put(event)
            case ev.EventRejected():
                self.mailbox.reject(event.number, event.reason)
            case ev.StateChanged():
                _change_state(scope, event, self._copied)
                self.is_in_line = False
            case ev.Emitted():
                pass
            case ev.AnswerRejected():
                question = self.questions[event.id]
                question.answer = question.answered_by = question.answered_at = None
                question.ended = None
            case _:
                self._note_activity(scope, _current(scope), event)

    @property
    def has_begun(self) -> bool:
        """Whether it has finished a step, or started an effect or asked a question in its first."""
        first = self.top.current
        return bool(self.top.steps or self.questions or (first and first.effects))

    def preview(self, change: ev.CodeChanged) -> None:
        """Show the run as it would be under other code, though the journal does not say so yet."""
        self._change_code(self.scopes[change.scope], change)
        self.previews.append(change)

    def _finish_step(self, scope: Scope, event: ev.StepFinished) -> None:
        step = scope.current or _current(scope)
        step.edge, step.target, step.error = event.edge, event.target, event.error
        step.patch, step.seconds = event.patch, event.at - step.started
        scope.steps.append(step)
        if event.seq > step.events:  # it did more than return
            self.suspects.end_visit(scope, step, is_dropped=event.error is not None)
            if self._woken_by >= step.events:
                scope.counted_from = step.index + 1
        scope.arrived_by = event.error
        if event.patch:
            scope.state = apply(scope.state, event.patch, self._copied)
        if event.details:
            scope.change_details(event.details)
        if event.target is None:
            scope.current, scope.ended = None, event.seq
        else:
            scope.current = Step(step.index + 1, event.target, event.at, event.seq + 1)

    def _decide_race(self, activity: Activity, event: ev.RaceDecided) -> None:
        activity.races[event.key] = event
        for question in _mark_losers(activity, event, True):
            if question.event_number is not None:  # it came too late to be used, so it is unread
                self.mailbox.put_back(question.event_number)
                question.answer = question.answered_at = question.event_number = None
        losers = {*event.used, *event.dropped}
        for label, _, mark in activity.marks():
            if label in losers:
                for effect in _effects_in(mark):
                    self.suspects.add(effect)

    def _change_code(self, scope: Scope, event: ev.CodeChanged) -> None:
        index, renamed = len(scope.steps), event.renamed
        scope.first_shape, scope.shape = scope.first_shape or scope.shape, event.shape
        before, scope.state = scope.state, apply(clone(scope.state), event.patch)
        if (kept := surviving(scope.details, before, scope.state)) != scope.details:
            scope.change_details(whole(clone(kept)))
        scope.prologues[index] = [*scope.prologues.get(index, []), *event.patch]
        scope.renamed = renamed | {old: renamed.get(new, new) for old, new in scope.renamed.items()}
        if scope.current and event.node:
            scope.current.node = event.node
        route, n = scope.route, len(scope.route)

        def today(place: Site) -> Site:
            is_below = len(place) > n and place[:n] == route
            return (*route, renamed.get(place[n], place[n]), *place[n + 1 :]) if is_below else place

        self.suspects.rename(today)
        for below in scope.walk() if scope.number else self.scopes_of_visit():
            below.route = today(below.route)

    def _resume(self, event: ev.RunResumed) -> None:
        # Time spent stopped belongs to no step.
        earlier = islice(reversed(self.events), 1, None)
        stopped = next(e for e in earlier if not isinstance(e, _WHILE_STOPPED))
        for scope in self.scopes_of_visit():
            if scope.current:
                scope.current.started += event.at - stopped.at
                for effect in scope.current.effects:
                    if effect.status == "started":  # it was interrupted
                        self.suspects.add(effect)
        current = self.top.current
        was_cancelled_after_failing = (
            self.status == "cancelled" and current and current.activity.gave_up
        )
        if current and (self.status == "failed" or was_cancelled_after_failing):
            _reset_failures(current.activity)
        self.status, self.waiting, self.error = "running", {}, None
        self.max_steps, self.went_on_at = event.max_steps, event.at

    def _note_activity(self, scope: Scope, step: Step, event: ev.Stored) -> None:
        """Take in an event of the visit under way."""
        activity = step.activity
        activity.has_branches |= getattr(event, "aside", None) is not None
        match event:
            case ev.EffectStarted():
                if doubt := activity.doubts.pop(("effect", event.key), None):
                    self.suspects.clear_by_answer(scope, step, doubt)
                effect = self._start_effect(activity, event)
                effect.is_given = doubt is not None and isinstance(doubt.answer, dict)
            case ev.EffectFinished() | ev.EffectFailed():
                self._end_effect(scope, step, event)
            case ev.TokensUsed():
                tries = activity.effects.get(event.key or "")
                self._count(scope, event.usage, event.charge, tries[-1] if tries else None)
            case ev.RaceDecided():
                self._decide_race(activity, event)
            case ev.QuestionAsked():
                self._add_question(scope, step, event)
            case ev.AttemptFailed():
                _fail_attempt(scope, activity, event)
            case ev.ChildStarted() if event.child == len(self.scopes):
                self._start_child(scope, step, event)
            case _:
                raise ValueError(f"a {event.kind} event cannot come here")

    def _add_question(self, scope: Scope, step: Step, event: ev.QuestionAsked) -> None:
        question = self.questions[event.id] = Question(
            id=event.id,
            key=event.key,
            prompt=event.prompt,
            about=event.about,
            node=step.node,
            schema=event.schema,
            in_doubt=event.in_doubt,
            asked_at=event.at,
            scope=event.scope,
            version=scope.shape.version,
            waits_for=event.waits_for,
            event=event.event,
            deadline=event.deadline,
            races=event.races,
            seq=event.seq,
            aside=event.aside,
        )
        activity = step.activity
        activity.questions.append(question)
        if event.in_doubt:
            question.suspects = self.suspects.asked_about(site_of(scope, step), event)
            activity.doubts["call" if "child" in event.about else "effect", event.key] = question
        elif event.waits_for != "breakpoint":
            activity.asked.setdefault(event.key, []).append(question)

    def _start_child(self, scope: Scope, step: Step, event: ev.ChildStarted) -> None:
        shape = self.scopes[event.shape].shape if isinstance(event.shape, int) else event.shape
        same_key = step.activity.children.setdefault(event.key, [])
        step.activity.doubts.pop(("call", event.key), None)
        # Another state under the same key makes a new child, with new questions.
        label = f"{event.key} ({len(same_key) + 1})" if same_key else event.key
        child = Scope(
            shape,
            apply({}, event.patch),
            Step(0, shape.nodes[0], event.at, event.seq + 1),
            event.child,
            (*scope.address, (step.index, label)),
            prologues={0: event.patch},
            route=(*site_of(scope, step), event.key),
            seq=event.seq,
            aside=event.aside,
        )
        if event.details:
            child.change_details(whole(event.details))
        self.scopes.append(child)
        same_key.append(child)

    def _start_effect(self, activity: Activity, event: ev.EffectStarted) -> Effect:
        series, patch = event.series, event.arguments
        self.arguments[series] = apply(self.arguments.get(series), patch, self._copied)
        replaces_all = bool(patch) and patch[0]["op"] == "set" and not patch[0]["path"]
        base = None if replaces_all else self._last_effects.get(series)
        # Made even for a later try, since the next arguments of its series patch these.
        effect = self._last_effects[series] = Effect(
            event.key,
            event.name,
            event.digest,
            event.alias,
            event.idempotent,
            event.at,
            patch,
            base,
        )
        if earlier := activity.effect(event.key, event.digest):
            effect = earlier
        else:
            activity.effects.setdefault(event.key, []).append(effect)
        # Only an idempotent effect is tried again while an earlier try is open.
        effect.earlier_risk, effect.risk = effect.risk if event.idempotent else None, "in_doubt"
        effect.status, effect.started, effect.ended = "started", event.at, None
        effect.seq, effect.aside, effect.expected = event.seq, event.aside, True
        effect.idempotent, effect.read_only = event.idempotent, event.read_only
        effect.function, effect.holder = event.function, event.holder
        effect.keys, effect.request = event.keys, event.request
        effect.starts, effect.try_ended = effect.starts + 1, inf
        self.suspects.note_risk(effect)
        return effect

    def spent(self, address: Address) -> Spent:
        """What the graph at `address` has spent, with its children."""
        if address:
            return self._spent.get(address, Spent())
        return Spent(self.usage.total_tokens, self.bill.known)

    def _count(self, scope: Scope, usage: Usage, charge: Charge, effect: Effect | None) -> None:
        self.usage += usage
        self.bill.add(usage, charge)
        for depth in range(len(scope.address)):
            address = scope.address[: depth + 1]
            self._spent[address] = self.spent(address).plus(usage, charge)
        if effect:
            effect.usage = effect.usage + usage if effect.usage else usage
            effect.cost = total_cost(effect.cost, charge.cost)

    def _end_effect(
        self, scope: Scope, step: Step, event: ev.EffectFinished | ev.EffectFailed
    ) -> None:
        effect = step.activity.effect(event.key, event.digest)
        if effect is None:
            raise ValueError(f"the effect {event.key!r} ends before it starts")
        effect.seconds, effect.try_ended = event.at - effect.started, event.seq
        if event.usage:
            self._count(scope, event.usage, event.charge or Charge(), effect)
        if isinstance(event, ev.EffectFinished):
            effect.status, effect.result, effect.details = "done", event.result, event.details
            effect.risk, effect.ended = None, event.seq
            self.suspects.note_risk(effect)
            if effect.keys:
                self.suspects.clear_by_keys(scope, step, effect)
            return
        risk = worst(event.outcome, effect.earlier_risk or "refused")
        effect.risk = None if risk == "refused" else risk
        effect.is_unseen &= effect.risk is not None
        effect.status = "due" if event.retrying or event.error is None else "failed"
        if event.error is not None:
            effect.failed_at = effect.ended = None if event.retrying else event.seq
            effect.errors.append(event.error)
            effect.outcomes.append(event.outcome)
            effect.spent += 1
        self.suspects.note_risk(effect)
        self.suspects.add(effect)


_WHILE_STOPPED = (ev.QuestionAnswered, ev.CodeChanged, ev.EventReceived)


def _current(scope: Scope) -> Step:
    if scope.current is None:
        raise ValueError("there are events after END")
    return scope.current


def _change_state(scope: Scope, event: ev.StateChanged, copied: set[int] | None) -> None:
    step = _current(scope)
    scope.state = apply(scope.state, event.patch, copied)
    scope.prologues[step.index] = [*scope.prologues.get(step.index, []), *event.patch]
    scope.change_details(event.details or [])
    step.events = event.seq + 1  # so that a fork begins with what the node was given


def _fail_attempt(scope: Scope, activity: Activity, event: ev.AttemptFailed) -> None:
    activity.errors.append(event.error)
    activity.culprits = event.culprits
    activity.gave_up = None if event.retrying else event.error
    scope.failed_at = scope.ended = None if event.retrying else event.seq
    if event.retrying:
        activity.retries += 1
        activity.spent += 1
        _release_culprits(activity)


def _effects_in(mark: Mark) -> list[Effect]:
    if isinstance(mark, Scope):
        return mark.binding_effects()
    return [mark] if isinstance(mark, Effect) and mark.is_binding else []


def _mark_losers(activity: Activity, race: ev.RaceDecided, has_lost: bool) -> list[Question]:
    """Mark the calls of a race's losing branches, or unmark them. Returns the questions dropped."""
    labels, used = set(race.dropped), set(race.used)
    questions = [
        doubt for (verb, key), doubt in activity.doubts.items() if label_of(verb, key) in labels
    ]
    for label, _, mark in activity.marks():
        for effect in _effects_in(mark) if label in labels or label in used else ():
            effect.is_unseen = has_lost
        if label in labels:
            mark.expected, mark.lost_race = False, has_lost
            if isinstance(mark, Question):
                questions.append(mark)
            elif isinstance(mark, Scope):
                below = (question for step in mark.every_step() for question in step.questions)
                questions += (q for q in below if q.ended is None or q.event_number is not None)
    for question in questions:
        question.lost_race = has_lost
    return questions


def _reset_failures(activity: Activity) -> None:
    """Let a visit that failed for good be tried again, with its retries unspent."""
    activity.spent, activity.gave_up = 0, None
    activity.recoveries += 1
    activity.doubts = {call: q for call, q in activity.doubts.items() if q.answer != "fail"}
    _release_culprits(activity)


def _release_culprits(activity: Activity) -> None:
    """Let the effects and children that failed an attempt run again."""
    culprits, activity.culprits = set(activity.culprits), []
    for key in culprits & activity.races.keys():  # a race that an error won is run anew
        _mark_losers(activity, activity.races.pop(key), False)
    released = standing = inf
    for _, key, mark in activity.marks():
        if key not in culprits or isinstance(mark, Question):  # a deadline stays missed
            standing = min(standing, mark.failed_at or inf)
            continue
        released, mark.failed_at = min(released, mark.failed_at or inf), None
        if isinstance(mark, Effect) and mark.status == "failed":
            mark.status, mark.spent, mark.ended = "due", 0, None
        elif isinstance(mark, Scope) and mark.current:
            mark.ended = None
            _reset_failures(mark.current.activity)
    # Only an error that stays in the journal is sure to come again, and its handler with it.
    for _, _, mark in activity.marks():
        follows_released = mark.seq > released and mark.aside in (None, "error")
        if follows_released or (mark.aside == "error" and mark.seq < standing):
            mark.expected = False
