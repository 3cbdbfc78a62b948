"""How a run, a step, a call or a question stands, in the words that every view uses."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Literal

from agentgraph.graph.shape import Edge
from agentgraph.journal.events import EventReceived, RaceDecided, Status
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Effect, Mark, Question, Scope, Step, label_of
from agentgraph.journal.summary import has_no_answer, problem_of
from agentgraph.journal.usage import dollars
from agentgraph.support.times import as_utc
from agentgraph.view.wording import counted, duration, json_line, one_line, some

ShownStatus = Status | Literal["crashed", "queued", "no answer", "lost the race"]
"""A stored status, or one that is worked out from it and says more."""
Standings = Mapping[str, str]
"""Each `RunInfo.standing` by its run's id. A journal cannot tell that its run has crashed."""
NO_STANDINGS: Standings = MappingProxyType({})


def node_of(scope: Scope, step: Step) -> str:
    """The name of a step's node, after any renaming by migrations."""
    return scope.renamed.get(step.node, step.node)


def edge_of(scope: Scope, step: Step) -> Edge:
    """The edge that a finished step took."""
    target = step.target and scope.renamed.get(step.target, step.target)
    return Edge(node_of(scope, step), step.edge, target, step.error is not None)


def shown_tags(tags: Mapping[str, str]) -> dict[str, str]:
    """A run's tags, without those that agentgraph sets for itself."""
    return {name: value for name, value in tags.items() if not name.startswith("agentgraph.")}


def unused_events(record: Record, most: int) -> list[str]:
    """A line for each event that was passed over for its shape, or that no node has read."""
    box = record.mailbox
    unread = [f"unread event {one_line(e.name, 60)} {json_line(e.value)}" for e in box.unread()]
    passed_over = [
        f"passed over event {one_line(name, 60)}: {one_line(reason, 200)}"
        for (name, _), reason in box.rejected.items()
    ]
    return some(passed_over + unread, "event", most)


def warning_of(problem: str) -> str:
    """The badge for a run that is done, but has this `problem`. A list of runs has only its text."""
    if problem.startswith("It passed over the event"):
        return "event passed over"
    return "no answer" if problem.startswith("It reached ") else "in doubt"


def visit_status(scope: Scope, step: Step, statuses: Mapping[Scope, ShownStatus]) -> ShownStatus:
    """The status of the run or child for the step that it stands in, and `done` for the others."""
    return statuses[scope] if step is scope.current else "done"


def effect_status(effect: Effect, visit: ShownStatus) -> str:
    """How an effect stands, in a `visit` with that status. Only an irreversible one has outcomes."""
    has_lost = effect.lost_race or visit == "lost the race"
    if effect.status == "done":
        return "done"
    if effect.status == "started" and not has_lost:
        return "in doubt" if effect.in_doubt and visit != "running" else "not finished"
    if effect.is_irreversible and effect.risk:
        return "in doubt" if effect.in_doubt else "failed"
    if effect.status != "failed":
        return "cancelled" if has_lost else "to run again"
    if not effect.is_irreversible:
        return "raised"
    return "was in doubt" if effect.outcome == "in_doubt" else effect.outcome


def question_status(question: Question) -> str:
    """How a question, a timer or the wait for an event stands."""
    if question.lost_race:
        return "withdrawn" if question.is_for_a_person else "not waited for"
    if question.expired:
        return "over" if question.waits_for == "clock" else "timed out"
    if question.answered:
        return "received" if question.event else "answered"
    return "open" if question.is_for_a_person else "waiting"


def race_result(race: RaceDecided) -> str:
    """Which branch of a race came first."""
    winner = one_line(race.winner, 60)
    return f"race ended by an error in {winner}" if race.failed else f"race won by {winner}"


def losers_in(step: Step) -> dict[Mark, RaceDecided]:
    """The calls of a step that lost a race, and all that was unfinished in them, with that race."""
    losers: dict[Mark, RaceDecided] = {}
    if not (races := step.races):
        return losers
    lost_in = {label: race for race in reversed(races) for label in race.dropped}
    marks = [(label, mark) for label, _, mark in step.activity.marks()]
    marks += ((label_of(*call), doubt) for call, doubt in step.activity.doubts.items())
    for label, mark in marks:
        if race := lost_in.get(label):
            losers[mark] = race
            for scope in mark.walk() if isinstance(mark, Scope) else ():
                if visit := scope.current:
                    effects = (effect for effect in visit.effects if effect.ended is None)
                    questions = (question for question in visit.questions if question.lost_race)
                    losers |= dict.fromkeys([scope, *effects, *questions], race)
    return losers


def shown_status(record: Record, standings: Standings = NO_STANDINGS) -> ShownStatus:
    """A run's status, with `crashed`, `queued` and `no answer` told apart from the stored ones."""
    match record.status, standings.get(record.id):
        case "running", "crashed":
            return "crashed"
        case "running", "queued":
            return "queued"
        case "done", _ if has_no_answer(record.top):
            return "no answer"
    return record.status


def statuses_of(record: Record, standings: Standings = NO_STANDINGS) -> dict[Scope, ShownStatus]:
    """The status of a run and of each of its children."""
    awaited, losers = {record.top}, set[Scope]()
    scopes = record.scopes_of_visit() if record.skipped else record.scopes
    for scope in scopes:  # a caller comes before its children
        if scope in awaited and scope.current:
            awaited.update(scope.current.children)
        if scope.lost_race:
            losers.update(below for below in scope.walk() if below.current)
    status = shown_status(record, standings)
    waits = _waits_within(record)
    return {
        scope: "lost the race"
        if scope in losers
        else _status(scope, record, status, scope in awaited, waits.get(scope, "paused"))
        for scope in scopes
    }


def _waits_within(record: Record) -> dict[Scope, ShownStatus]:
    """For each scope with open questions in or below it, whether a person is to answer any."""
    statuses: dict[Scope, ShownStatus] = {}
    for question in record.waits:
        scope = record.scopes[question.scope]
        if statuses.get(scope) != "paused":
            statuses[scope] = "paused" if question.is_for_a_person else "waiting"
    for scope in reversed(record.scopes_of_visit()) if statuses else ():
        for child in scope.current.children if scope.current else ():
            if child in statuses and statuses.get(scope) != "paused":
                statuses[scope] = statuses[child]
    return statuses


def _status(
    scope: Scope, record: Record, status: ShownStatus, is_awaited: bool, at_rest: ShownStatus
) -> ShownStatus:
    step = scope.current
    if step is None:
        return "no answer" if has_no_answer(scope) else "done"
    if scope is record.top:
        return status
    if len(step.failures) > step.activity.retries + step.activity.recoveries:
        return "failed"
    if not is_awaited:
        return "cancelled"
    if record.status == "failed":
        return "paused" if any(not q.answered for q in step.questions) else "cancelled"
    return at_rest if record.status == "paused" else status


def focus_of(record: Record) -> Scope:
    """The innermost graph that a run failed in, waits in or was last at work in."""
    if record.waits:
        return record.scopes[(sorted(record.waits, key=lambda q: not q.is_for_a_person))[0].scope]
    scope = record.top
    while step := scope.current:
        unfinished = [child for child in step.children if child.current and not child.lost_race]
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


def first_of(waits: Sequence[Question], depth: int = 0) -> list[str]:
    """What each branch of one open race waits for. The race is at `depth` in their `races`."""
    branches = defaultdict[str, list[Question]](list)
    for question in waits:
        branches[question.races[depth][2]].append(question)
    return [_all_of(branch, depth + 1) for branch in branches.values()]


def _all_of(waits: Sequence[Question], depth: int) -> str:
    parts = [_wait_in_race(question) for question in waits if len(question.races) == depth]
    for race in open_races(waits, depth).values():
        parts.append(f"({' or '.join(first_of(race, depth))})")
    return " and ".join(parts)


def _wait_in_race(question: Question) -> str:
    kind = {"clock": "the timer", "event": "the event"}.get(question.waits_for, "an answer to")
    until = "" if question.deadline is None else f" until {as_utc(question.deadline)}"
    return f"{kind} {one_line(question.event or question.key, 40)}{until}"


def open_races(waits: Sequence[Question], depth: int = 0) -> dict[tuple[int, str], list[Question]]:
    """The waits that stand in races, by the scope and the key of the race at `depth`."""
    races = defaultdict[tuple[int, str], list[Question]](list)
    for question in waits:
        if len(question.races) > depth:
            races[question.races[depth][:2]].append(question)
    return races


def race_lines(record: Record) -> dict[tuple[int, str], str]:
    """What each open race waits for, in one line, by its scope and key."""
    return {
        race: f"the first of: {'; '.join(some(first_of(waits), 'wait'))}"
        for race, waits in open_races(record.waits).items()
    }


def totals(record: Record) -> list[str]:
    """A run's steps, time at work, tokens and cost in words."""
    steps, current = record.top.steps, record.top.current
    last = next(e for e in reversed(record.events) if not isinstance(e, EventReceived))
    unfinished = max(last.at - current.started, 0) if current else 0
    facts = [counted(len(steps), "step"), duration(sum(s.seconds for s in steps) + unfinished)]
    tokens = record.usage.total_tokens
    return [*facts, counted(tokens, "token"), dollars(record.bill.cost)] if tokens else facts


def status_line(record: Record, standings: Standings = NO_STANDINGS) -> str:
    """A run's status, node, totals and problem, in one line."""
    current = record.top.current
    where = f" in {one_line(current.node, 60)}" if current else ""
    problem = problem_of(record)
    error = f": {one_line(problem, 400)}" if problem else ""
    return f"{shown_status(record, standings)}{where} after {', '.join(totals(record))}{error}"
