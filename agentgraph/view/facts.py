"""What every view says alike: a step's place in today's graph, and how a run stands."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal

from agentgraph.graph.shape import Edge, Shape
from agentgraph.journal.events import EventReceived, Status
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Question, Scope, Step
from agentgraph.journal.summary import has_no_answer, is_agent, problem_of
from agentgraph.journal.usage import dollars
from agentgraph.support.times import as_utc
from agentgraph.view.wording import counted, duration, json_line, one_line, some

Mood = Status | Literal["crashed", "queued", "no answer"]
"""A status as a person should see it."""
Standings = Mapping[str, str]
"""Each `RunInfo.standing` by its run's id. A journal cannot tell that its run has crashed."""
NO_STANDINGS: Standings = MappingProxyType({})


def node_of(scope: Scope, step: Step) -> str:
    """What today's code calls the node of `step`."""
    return scope.renamed.get(step.node, step.node)


def edge_of(scope: Scope, step: Step) -> Edge:
    """The edge that a finished step took."""
    target = step.target and scope.renamed.get(step.target, step.target)
    return Edge(node_of(scope, step), step.edge, target, step.error is not None)


def is_unnamed(shape: Shape) -> bool:
    """Whether this is an agent that has only its class for a name."""
    return shape.name in ("Agent", "ReActAgent") and is_agent(shape)


def shown_tags(tags: Mapping[str, str]) -> dict[str, str]:
    """A run's tags, without those that agentgraph sets for itself."""
    return {name: value for name, value in tags.items() if not name.startswith("agentgraph.")}


def unused_events(record: Record, most: int) -> list[str]:
    """The events that were sent to a run and that no node has got, each in a line."""
    box = record.mailbox
    unread = [f"unread event {one_line(e.name, 60)} {json_line(e.value)}" for e in box.unread()]
    rejected = [one_line(f"rejected event: {why}", 200) for why in box.rejected.values()]
    return some(unread + rejected, "event", most)


def mood_of(record: Record, standings: Standings = NO_STANDINGS) -> Mood:
    """Where a run stands."""
    match record.status, standings.get(record.id):
        case "running", "crashed":
            return "crashed"
        case "running", "queued":
            return "queued"
        case "done", _ if has_no_answer(record.top):
            return "no answer"
    return record.status


def statuses_of(record: Record, standings: Standings = NO_STANDINGS) -> dict[Scope, Mood]:
    """Where a run and each of its children stands."""
    awaited = {record.top}
    for scope in record.scopes:  # a caller comes before its children
        if scope in awaited and scope.current:
            awaited.update(scope.current.children)
    mood = mood_of(record, standings)
    waits = _waits_within(record)
    return {
        scope: _status(scope, record, mood, scope in awaited, waits.get(scope, "paused"))
        for scope in record.scopes
    }


def _waits_within(record: Record) -> dict[Scope, Mood]:
    """For each scope with open questions in or below it, whether a person is to answer any."""
    moods: dict[Scope, Mood] = {}
    for question in record.waits:
        scope = record.scopes[question.scope]
        if moods.get(scope) != "paused":
            moods[scope] = "paused" if question.is_for_a_person else "waiting"
    for scope in reversed(record.scopes) if moods else ():
        for child in scope.current.children if scope.current else ():
            if child in moods and moods.get(scope) != "paused":
                moods[scope] = moods[child]
    return moods


def _status(scope: Scope, record: Record, mood: Mood, is_awaited: bool, at_rest: Mood) -> Mood:
    step = scope.current
    if step is None:
        return "no answer" if has_no_answer(scope) else "done"
    if scope is record.top:
        return mood
    if len(step.failures) > step.activity.retries + step.activity.recoveries:
        return "failed"
    if not is_awaited:
        return "cancelled"
    if record.status == "failed":
        return "paused" if any(not q.answered for q in step.questions) else "cancelled"
    return at_rest if record.status == "paused" else mood


def focus_of(record: Record) -> Scope:
    """The innermost graph that a run failed in, waits in or was last at work in."""
    if record.waits:
        return record.scopes[(sorted(record.waits, key=lambda q: not q.is_for_a_person))[0].scope]
    scope = record.top
    while step := scope.current:
        unfinished = [child for child in step.children if child.current]
        if record.status == "failed":
            blamed = [
                c for key in step.activity.culprits for c in step.activity.children.get(key, ())
            ]
            failed = [c for c in unfinished if c.current and c.current.activity.gave_up]
            same = [c for c in failed if c.current and c.current.activity.gave_up == record.error]
            # An error that no node can catch, such as the step limit, marks no attempt.
            unfinished = same or [c for c in failed if c in blamed] if step.failures else unfinished
        if not unfinished:
            break
        scope = unfinished[0]
    return scope


def awaited(question: Question) -> list[str]:
    """What an open question waits for and until when, unless that is a person with no deadline."""
    what = [f"for the event {one_line(question.event, 40)}"] if question.event else []
    return what + ([] if question.deadline is None else [f"until {as_utc(question.deadline)}"])


def totals(record: Record) -> list[str]:
    """A run's steps, time at work, tokens and cost in words."""
    steps, current = record.top.steps, record.top.current
    last = next(e for e in reversed(record.events) if not isinstance(e, EventReceived))
    unfinished = max(last.at - current.started, 0) if current else 0
    facts = [counted(len(steps), "step"), duration(sum(s.seconds for s in steps) + unfinished)]
    tokens = record.usage.total_tokens
    return [*facts, counted(tokens, "token"), dollars(record.bill.cost)] if tokens else facts


def outcome(record: Record, standings: Standings = NO_STANDINGS) -> str:
    """How a run stands, in one line."""
    current = record.top.current
    where = f" in {one_line(current.node, 60)}" if current else ""
    problem = problem_of(record)
    error = f": {one_line(problem, 400)}" if problem else ""
    return f"{mood_of(record, standings)}{where} after {', '.join(totals(record))}{error}"
