"""The fold: all that is known of a run follows from its events, applied in order."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from agentgraph.journal import events as ev
from agentgraph.journal.failure import Failure
from agentgraph.journal.steps import Activity, Effect, Question, Scope, Step
from agentgraph.journal.usage import Usage
from agentgraph.state.patch import apply
from agentgraph.state.values import clone


@dataclass(slots=True)
class Inheritance:
    """What a run's first patches build on: its parent's state and last effect arguments."""

    state: dict[str, Any] = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)

    def absorb(self, events: Iterable[ev.Stored]) -> None:
        """Move past the events of one more ancestor."""
        for event in events:
            if isinstance(event, ev.EffectStarted):
                self.arguments[event.series] = apply(
                    self.arguments.get(event.series), event.arguments
                )
            elif (
                isinstance(event, ev.RunStarted | ev.StepFinished | ev.CodeChanged)
                and not event.scope
            ):
                self.state = apply(self.state, event.patch)


class Record:
    """A run as far as its events go."""

    def __init__(self, start: ev.RunStarted, inherited: Inheritance) -> None:
        self.id = start.run_id
        self.start = start
        self.inherited = inherited
        self.events: list[ev.Stored] = [start]
        self.status: ev.Status = "running"
        self.error: Failure | None = None
        self.usage = Usage()
        self.max_steps = start.max_steps
        self.waiting: list[str] = []
        self.questions: dict[str, Question] = {}
        self.arguments: dict[str, Any] = clone(inherited.arguments)
        self._last_effects: dict[str, Any] = dict(inherited.arguments)
        self.top = Scope(
            start.shape,
            apply(clone(inherited.state), start.patch),
            Step(0, start.node, start.at, 1),
            prologues={0: start.patch},
            base=inherited.state,
            arrived_by=start.error,
        )
        self.scopes = [self.top]
        self.previewed = False
        # Effects that began and never ended, by node and key. A later visit must not repeat one.
        self.unsettled: dict[tuple[str, ...], Effect] = {}

    def after(self, events: int) -> "Record":
        """The run as it was after its first `events` events."""
        earlier = Record(self.start, self.inherited)
        for event in self.events[1:events]:
            earlier.apply(event)
        return earlier

    def bequest(self) -> Inheritance:
        """What a run that follows this one inherits."""
        return Inheritance(clone(self.top.state), clone(self.arguments))

    def apply(self, event: ev.Stored) -> None:
        """Take in the next event."""
        self.events.append(event)
        scope = self.scopes[event.scope]
        if type(event) is ev.StepFinished:  # the commonest by far, and a class pattern is slow
            self._finish_step(scope, event)
            return
        match event:
            case ev.RunStopped():
                self.status, self.waiting, self.error = event.status, event.waiting, event.error
            case ev.RunResumed():
                self._resume(event)
            case ev.CodeChanged():
                _change_code(scope, event)
            case ev.QuestionAnswered():
                question = self.questions[event.id]
                question.answer, question.answered_by = event.answer, event.by
                question.answered_at = event.at
                self.waiting = [id for id in self.waiting if id != event.id]
            case ev.AnswerRejected():
                question = self.questions[event.id]
                question.answer = question.answered_by = question.answered_at = None
            case _:
                self._note_activity(scope, _current(scope), event)

    def preview(self, change: ev.CodeChanged) -> None:
        """Show the run as it would be under other code, though the journal does not say so yet."""
        _change_code(self.scopes[change.scope], change)
        self.previewed = True

    def _finish_step(self, scope: Scope, event: ev.StepFinished) -> None:
        step = _current(scope)
        step.edge, step.target, step.error = event.edge, event.target, event.error
        step.patch, step.seconds = event.patch, event.at - step.started
        scope.steps.append(step)
        for question in step.questions if self.unsettled else ():
            if question.in_doubt and question.answer == "fail":
                self.unsettled.pop((*scope.route, step.node, question.in_doubt), None)
        scope.arrived_by = event.error
        if event.patch:
            scope.state = apply(scope.state, event.patch)
        target = event.target
        scope.current = (
            None if target is None else Step(step.index + 1, target, event.at, event.seq + 1)
        )

    def _resume(self, event: ev.RunResumed) -> None:
        # Time spent stopped belongs to no step.
        stopped = next(e for e in reversed(self.events[:-1]) if not isinstance(e, _WHILE_STOPPED))
        for scope in self.scopes:
            if scope.current:
                scope.current.started += event.at - stopped.at
        current = self.top.current
        was_cancelled_after_failing = (
            self.status == "cancelled" and current and current.activity.gave_up
        )
        if current and (self.status == "failed" or was_cancelled_after_failing):
            _forgive(current.activity)
        self.status, self.waiting, self.error = "running", [], None
        self.max_steps = event.max_steps

    def _note_activity(self, scope: Scope, step: Step, event: ev.Stored) -> None:
        activity = step.activity
        match event:
            case ev.EffectStarted():
                effect = self._start_effect(activity, event)
                if not effect.idempotent:
                    self.unsettled[*scope.route, step.node, event.key] = effect
            case ev.EffectFinished() | ev.EffectFailed():
                self._end_effect(activity, event)
                self.unsettled.pop((*scope.route, step.node, event.key), None)
            case ev.QuestionAsked():
                question = Question(
                    event.id,
                    event.key,
                    event.prompt,
                    event.about,
                    step.node,
                    event.schema,
                    event.in_doubt,
                    event.at,
                    event.scope,
                    activity.retries,
                    event.aside,
                )
                self.questions[event.id] = question
                activity.questions.append(question)
            case ev.AttemptFailed():
                activity.errors.append(event.error)
                activity.culprits = event.culprits
                activity.gave_up = None if event.retrying else event.error
                if event.retrying:
                    activity.retries += 1
                    activity.spent += 1
                    _release_culprits(activity)
            case ev.ChildStarted() if event.child == len(self.scopes):
                shape = (
                    self.scopes[event.shape].shape if isinstance(event.shape, int) else event.shape
                )
                same_key = activity.children.setdefault(event.key, [])
                # A retry that gives a child another state gets a new child, with new questions.
                label = f"{event.key} ({len(same_key) + 1})" if same_key else event.key
                child = Scope(
                    shape,
                    apply({}, event.patch),
                    Step(0, shape.nodes[0], event.at, event.seq + 1),
                    event.child,
                    (*scope.address, (step.index, label)),
                    prologues={0: event.patch},
                    route=(*scope.route, step.node, event.key),
                    attempt=activity.retries,
                    aside=event.aside,
                )
                self.scopes.append(child)
                same_key.append(child)
            case _:
                raise ValueError(f"a {event.kind} event cannot come here")

    def _start_effect(self, activity: Activity, event: ev.EffectStarted) -> Effect:
        series, patch = event.series, event.arguments
        self.arguments[series] = apply(self.arguments.get(series), patch)
        replaces_all = bool(patch) and patch[0]["op"] == "set" and not patch[0]["path"]
        base = None if replaces_all else self._last_effects.get(series)
        effect = Effect(
            event.key, event.name, event.digest, event.idempotent, event.at, patch, base
        )
        self._last_effects[series] = effect
        if earlier := activity.effect(event.key, event.digest):
            effect = earlier
        else:
            activity.effects.setdefault(event.key, []).append(effect)
        effect.status, effect.attempt, effect.started = "started", activity.retries, event.at
        effect.aside = event.aside
        effect.starts += 1
        return effect

    def _end_effect(self, activity: Activity, event: ev.EffectFinished | ev.EffectFailed) -> None:
        effect = activity.effect(event.key, event.digest)
        if effect is None:
            raise ValueError(f"the effect {event.key!r} ends before it starts")
        effect.seconds = event.at - effect.started
        if isinstance(event, ev.EffectFinished):
            effect.status, effect.result, effect.usage = "done", event.result, event.usage
            if event.usage:
                self.usage += event.usage
        elif event.error is None:
            effect.status = "due"
        else:
            effect.status = "due" if event.retrying else "failed"
            effect.errors.append(event.error)
            effect.spent += 1


_WHILE_STOPPED = (ev.QuestionAnswered, ev.CodeChanged)


def _current(scope: Scope) -> Step:
    if scope.current is None:
        raise ValueError("there are events after END")
    return scope.current


def _change_code(scope: Scope, event: ev.CodeChanged) -> None:
    index = len(scope.steps)
    scope.first_shape, scope.shape = scope.first_shape or scope.shape, event.shape
    scope.state = apply(scope.state, event.patch)
    scope.prologues[index] = [*scope.prologues.get(index, []), *event.patch]
    renamed = event.renamed
    scope.renamed = renamed | {old: renamed.get(new, new) for old, new in scope.renamed.items()}
    if scope.current and event.node:
        scope.current.node = event.node


def _forgive(activity: Activity) -> None:
    """Give a visit that failed for good a new start."""
    activity.spent, activity.gave_up = 0, None
    activity.recoveries += 1
    _release_culprits(activity)


def _release_culprits(activity: Activity) -> None:
    """Let the effects and children that failed an attempt run again."""
    culprits, activity.culprits = set(activity.culprits), []
    for key in culprits:
        for effect in activity.effects.get(key, ()):
            if effect.status == "failed":
                effect.status, effect.spent = "due", 0
        for child in activity.children.get(key, ()):
            if child.current:
                _forgive(child.current.activity)
