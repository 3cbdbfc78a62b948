"""What every view says alike: a step's place in today's graph, and how a run stands."""

from agentgraph.graph.shape import Edge
from agentgraph.journal.events import EventReceived, Status
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Question, Scope, Step
from agentgraph.support.times import as_utc
from agentgraph.view.wording import counted, duration, one_line


def node_of(scope: Scope, step: Step) -> str:
    """What today's code calls the node of `step`."""
    return scope.renamed.get(step.node, step.node)


def edge_of(scope: Scope, step: Step) -> Edge:
    """The edge that a finished step took."""
    target = step.target and scope.renamed.get(step.target, step.target)
    return Edge(node_of(scope, step), step.edge, target, step.error is not None)


def statuses_of(record: Record) -> dict[Scope, Status]:
    """Where a run and each of its children stands."""
    awaited = {record.top}
    for scope in record.scopes:  # a caller comes before its children
        if scope in awaited and scope.current:
            awaited.update(scope.current.children)
    return {scope: _status(scope, record, scope in awaited) for scope in record.scopes}


def _status(scope: Scope, record: Record, is_awaited: bool) -> Status:
    step = scope.current
    if step is None:
        return "done"
    if scope is record.top:
        return record.status
    if len(step.failures) > step.activity.retries + step.activity.recoveries:
        return "failed"
    if not is_awaited:
        return "cancelled"
    if record.status == "failed":
        return "paused" if any(not q.answered for q in step.questions) else "cancelled"
    if record.status == "paused":
        below = {child.number for child in scope.walk()}
        own = [question for question in record.waits if question.scope in below]
        return "waiting" if own and not any(q.is_for_a_person for q in own) else "paused"
    return record.status


def awaited(question: Question) -> list[str]:
    """What an open question waits for and until when, unless that is a person with no deadline."""
    what = [f"for the event {one_line(question.event, 40)}"] if question.event else []
    return what + ([] if question.deadline is None else [f"until {as_utc(question.deadline)}"])


def totals(record: Record) -> list[str]:
    """A run's steps, time at work and tokens in words."""
    steps, current = record.top.steps, record.top.current
    last = next(e for e in reversed(record.events) if not isinstance(e, EventReceived))
    unfinished = max(last.at - current.started, 0) if current else 0
    facts = [counted(len(steps), "step"), duration(sum(s.seconds for s in steps) + unfinished)]
    tokens = record.usage.total_tokens
    return [*facts, counted(tokens, "token")] if tokens else facts


def outcome(record: Record) -> str:
    """How a run stands, in one line."""
    current = record.top.current
    where = f" in {one_line(current.node, 60)}" if current else ""
    error = f": {one_line(str(record.error), 400)}" if record.error else ""
    return f"{record.status}{where} after {', '.join(totals(record))}{error}"
