"""How a run, a step, a call or a question stands, in the words that every view uses."""

import time
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Literal, NamedTuple

from agentgraph.graph.shape import Edge
from agentgraph.journal.events import (
    CodeChanged,
    EventReceived,
    QuestionAnswered,
    QuestionAsked,
    RaceDecided,
    RunResumed,
    RunStopped,
    Status,
)
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Effect, Mark, Question, Scope, Step, label_of
from agentgraph.journal.summary import (
    doubts_of,
    first_of,
    has_no_answer,
    may_have_run,
    open_races,
    other_risks_of,
    problem_of,
)
from agentgraph.journal.usage import dollars
from agentgraph.stores.base import Backend, Query, RunInfo
from agentgraph.support.times import as_utc
from agentgraph.view.wording import counted, duration, json_line, one_line, some

ShownStatus = Status | Literal["crashed", "queued", "no answer", "lost the race"]
"""A stored status, or one that is worked out from it and says more."""
Standings = Mapping[str, str]
"""Each `RunInfo.standing` by its run's id. A journal cannot tell that its run has crashed.

Nor can a fork's tell what is in doubt in the run that it came from, which `standings_of` adds.
"""
NO_STANDINGS: Standings = MappingProxyType({})
SETTLED = "settled by a person"
FAILED = "failed, but may have taken place"
_ORIGIN = "the origin of {}"


class Condition(NamedTuple):
    """How a run stands: its status, a `warning` for each thing amiss, and those things in words."""

    status: ShownStatus
    warnings: tuple[str, ...] = ()
    problems: tuple[str, ...] = ()

    def __str__(self) -> str:
        return ", ".join([self.status, *self.warnings])

    @property
    def badges(self) -> list[tuple[str, ShownStatus]]:
        """Each badge's text and tone. A run with something amiss has no healthy colour."""
        tone = (
            "paused" if self.warnings and self.status not in ("failed", "crashed") else self.status
        )
        return [(self.status, tone), *((warning, "paused") for warning in self.warnings)]


def standings_of(infos: Sequence[RunInfo], backend: Backend) -> Standings:
    """How these runs stand, with the calls in doubt in the runs that they were forked from."""
    known = {info.id: info for info in infos}
    found = infos
    while wanted := {info.forked_from for info in found if info.forked_from} - known.keys():
        found = backend.runs(Query(ids=wanted))
        known |= {info.id: info for info in found}
    standings = {}
    for info in infos:
        names, origin = list[str](), info
        while origin.forked_from in known:
            origin = known[origin.forked_from]
            names += _doubts(origin.standing, origin.in_doubt, origin.in_flight)
        standings |= {info.id: info.standing, _ORIGIN.format(info.id): _joined(names)}
    return standings


def _doubts(status: str, in_doubt: str | None, in_flight: str | None) -> list[str]:
    """The names of calls in doubt. One in flight is among them once nobody is making it."""
    return [names for names in (in_doubt, status != "running" and in_flight) if names]


def _joined(names: list[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def condition_of(run: Record | RunInfo, standings: Standings = NO_STANDINGS) -> Condition:
    """How a run stands, from its journal or from its row in a list."""
    status: ShownStatus
    if isinstance(run, Record):
        status, problem = shown_status(run, standings), problem_of(run)
        doubts, (failed, earlier) = _doubts(status, *doubts_of(run)), other_risks_of(run)
    else:
        status, problem = run.standing, run.problem  # type: ignore[assignment]
        doubts = _doubts(status, run.in_doubt, run.in_flight)
        failed, earlier = run.failed_calls, run.earlier_doubts
    warnings, problems = [], [problem] if problem else []
    if doubts:
        warnings.append("in doubt")
        problems.append(may_have_run(_joined(doubts)))
    if failed:
        warnings.append("call failed")
        problems.append(f"{failed} {FAILED}.")
    for names, where in (
        (earlier, "an earlier turn"),
        (standings.get(_ORIGIN.format(run.id)), "a run that it was forked from"),
    ):
        if names:
            warnings.append("earlier call in doubt")
            problems.append(f"In {where}, {may_have_run(names)}")
    if run.wakes_at is not None and run.wakes_at <= time.time():
        warnings.append("overdue")
    # The problem of a run that is done is in our own words, and a row has only those.
    if run.status == "done" and problem:
        status = "no answer" if problem.startswith("It reached ") else status
        warnings += ["event passed over"] * problem.startswith("It passed over ")
    return Condition(status, tuple(dict.fromkeys(warnings)), tuple(dict.fromkeys(problems)))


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


def listed_wait(info: RunInfo) -> str:
    """What a list says that a run waits for. A person or the clock alone goes without saying."""
    return "" if info.waits_for in (None, "clock", "answer") else f"for {info.waits_for}"


def visit_status(scope: Scope, step: Step, statuses: Mapping[Scope, ShownStatus]) -> ShownStatus:
    """The status of the run or child for the step that it stands in, and `done` for the others."""
    return statuses[scope] if step is scope.current else "done"


def effect_status(effect: Effect, visit: ShownStatus) -> str:
    """How an effect stands, in a `visit` with that status. Only an irreversible one has outcomes."""
    has_lost = effect.lost_race or visit == "lost the race"
    if effect.status == "done":
        return SETTLED if effect.is_given else "done"
    if effect.status == "started" and not has_lost:
        return "in doubt" if effect.in_doubt and visit != "running" else "not finished"
    if effect.is_irreversible and effect.risk:
        return "in doubt" if effect.in_doubt else "failed"
    if effect.status != "failed":
        return "cancelled" if has_lost else "to run again"
    if not effect.is_irreversible:
        return "raised"
    return "was in doubt" if effect.outcome == "in_doubt" else effect.outcome


def tries_of(effect: Effect) -> int:
    """How often an effect's function was called."""
    return effect.starts - effect.is_given


def question_state(
    record: Record, question: Question
) -> Literal["open", "answered", "expired", "withdrawn", "closed"]:
    """How a question stands, for whoever would answer it."""
    if question.lost_race:
        return "withdrawn"
    if question.answered:
        return "answered"
    if question.expired or question.is_overdue(time.time()):
        return "expired"
    return "open" if _is_awaited(record, question) else "closed"


def _is_awaited(record: Record, question: Question) -> bool:
    # It stays open while an answer to one beside it has the run going.
    step = record.scopes[question.scope].current
    is_pending = record.status == "running" and step is not None and question.seq >= step.events
    return is_pending or question.id in record.waiting


def question_status(record: Record, question: Question) -> str:
    """How a question, a timer or the wait for an event stands, in the word for its kind."""
    state, is_for_a_person = question_state(record, question), question.is_for_a_person
    if state == "answered":
        return "received" if question.event else "answered"
    if question.expired and state != "withdrawn":
        return "over" if question.waits_for == "clock" else "timed out"
    if state != "withdrawn" and _is_awaited(record, question):
        if state == "expired":
            return "expired" if is_for_a_person else "overdue"
        return "open" if is_for_a_person else "waiting"
    if state != "withdrawn" and record.status == "cancelled":
        step = record.scopes[question.scope].current
        if step and question.seq >= step.events:
            return "cancelled"
    return "withdrawn" if is_for_a_person else "not waited for"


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
        return "cancelled"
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
    return what + ([] if question.deadline is None else [_deadline(question)])


def _deadline(question: Question) -> str:
    is_past = question.is_overdue(time.time())
    return f"{'overdue since' if is_past else 'until'} {as_utc(question.deadline or 0)}"


def branches_of(waits: Sequence[Question]) -> list[str]:
    """What each branch of one open race waits for."""
    return first_of(waits, _wait_in_race)


def _wait_in_race(question: Question) -> str:
    kind = {"clock": "the timer", "event": "the event"}.get(question.waits_for, "an answer to")
    until = "" if question.deadline is None else f" {_deadline(question)}"
    return f"{kind} {one_line(question.event or question.key, 40)}{until}"


def race_lines(record: Record) -> dict[tuple[int, str], str]:
    """What each open race waits for, in one line, by its scope and key."""
    return {
        race: f"the first of: {'; '.join(some(branches_of(waits), 'wait'))}"
        for race, waits in open_races(record.waits).items()
    }


def seconds_of(record: Record, scope: Scope, step: Step, visit: ShownStatus) -> float:
    """How long a step has been at work, finished or not. Time spent stopped does not count."""
    if step is not scope.current:
        return step.seconds
    if visit == "failed" and step.failures and scope.failed_at is not None:
        return max(record.events[scope.failed_at].at - step.started, 0)
    if scope.number and visit in ("cancelled", "lost the race"):
        return max((effect.seconds for effect in step.effects), default=0)
    end = None
    for event in reversed(record.events):
        if isinstance(event, RunStopped):  # it may have been cancelled long after it first stopped
            end = event.at
        elif not isinstance(event, EventReceived | QuestionAnswered | CodeChanged):
            break
    return max((end or event.at) - step.started, 0)


def time_at_work(record: Record) -> float:
    """The seconds that a run's steps have taken, without any wait for a person."""
    top = record.top
    seconds = sum(seconds_of(record, top, step, record.status) for step in top.visits)
    # One who is asked in the run's own process, as at a terminal, does not stop the run.
    asked, waits = dict[str, float](), []
    for event in record.events if record.questions else ():
        if isinstance(event, QuestionAsked) and event.waits_for == "person":
            asked[event.id] = event.at
        elif isinstance(event, QuestionAnswered) and event.id in asked:
            waits.append((asked.pop(event.id), event.at))
        elif isinstance(event, RunStopped | RunResumed):
            asked.clear()
    counted_to = 0.0
    for start, end in sorted(waits):
        seconds -= max(end - max(start, counted_to), 0)
        counted_to = max(counted_to, end)
    return max(seconds, 0)


def totals(record: Record) -> list[str]:
    """A run's steps, time at work, tokens and cost in words."""
    facts = [counted(len(record.top.steps), "step"), duration(time_at_work(record))]
    tokens = record.usage.total_tokens
    return [*facts, counted(tokens, "token"), dollars(record.bill.cost)] if tokens else facts


def status_line(record: Record, standings: Standings = NO_STANDINGS) -> str:
    """A run's status, node, totals and problems, in one line."""
    current, condition = record.top.current, condition_of(record, standings)
    where = f" in {one_line(current.node, 60)}" if current else ""
    amiss = "".join(f", {warning}" for warning in condition.warnings)
    problems = "; ".join(one_line(problem, 400) for problem in condition.problems)
    line = f"{condition.status}{where}{amiss}{',' * bool(amiss)} after {', '.join(totals(record))}"
    return f"{line}: {problems}" if problems else line
