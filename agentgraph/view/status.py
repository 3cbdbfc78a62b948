"""How a run, a step, a call or a question stands, in the words that every view uses."""

import time
from collections.abc import Mapping, Sequence
from functools import cached_property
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
from agentgraph.support.agent_keys import GIVEN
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
    def tone(self) -> ShownStatus:
        """The status whose colour it has. A run with something amiss has no healthy colour."""
        is_amiss = self.warnings and self.status not in ("failed", "crashed")
        return "paused" if is_amiss else self.status

    @property
    def badges(self) -> list[tuple[str, ShownStatus]]:
        """Each badge's text and tone."""
        return [(self.status, self.tone), *((warning, "paused") for warning in self.warnings)]


def standings_of(infos: Sequence[RunInfo], backend: Backend) -> Standings:
    """How these runs stand, with the calls in doubt in the runs that they were forked from."""
    known = {info.id: info for info in infos}
    found = infos
    while wanted := {info.forked_from for info in found if info.forked_from} - known.keys():
        found = backend.runs(Query(ids=wanted))
        known |= {info.id: info for info in found}
    standings: dict[str, str] = {}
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
    if is_overdue(run):
        warnings.append("overdue")
    # The problem of a run that is done is in our own words, and a row has only those.
    if run.status == "done" and problem:
        status = "no answer" if problem.startswith("It reached ") else status
        if problem.startswith("It passed over "):
            warnings.append("event passed over")
    return Condition(status, tuple(dict.fromkeys(warnings)), tuple(dict.fromkeys(problems)))


def is_overdue(run: Record | RunInfo) -> bool:
    """Whether a run should have been woken by now."""
    return run.wakes_at is not None and run.wakes_at <= time.time()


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
    sent = [e for e in box.unread() if not e.name.startswith(GIVEN)]
    unread = [f"unread event {one_line(e.name, 60)} {json_line(e.value)}" for e in sent]
    passed_over = [
        f"passed over event {one_line(name, 60)}: {one_line(reason, 200)}"
        for (name, _), reason in box.rejected.items()
    ]
    return some(passed_over + unread, "event", most)


def listed_wait(info: RunInfo) -> str:
    """What a list says that a run waits for. A person or the clock alone goes without saying."""
    return "" if info.waits_for in (None, "clock", "answer") else f"for {info.waits_for}"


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


def focus_of(record: Record) -> Scope:
    """The innermost graph that a run failed in, waits in or was last at work in."""
    if record.waits:
        return record.scopes[max(record.waits, key=lambda q: q.is_for_a_person).scope]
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


class Statuses:
    """How a run stands, and each of its children, steps and calls. `statuses[scope]` is a scope's."""

    def __init__(self, record: Record, standings: Standings = NO_STANDINGS) -> None:
        self.record = record
        self._standings = standings
        scopes = record.scopes_of_visit() if record.skipped else record.scopes
        self._of_scopes = _statuses_of(record, scopes, shown_status(record, standings))
        # The scope of each step that has not finished, and of that step's effects.
        self._unfinished: dict[object, Scope] = {}
        for scope in scopes:
            if step := scope.current:
                self._unfinished |= dict.fromkeys([step, *step.effects], scope)

    def __getitem__(self, scope: Scope) -> ShownStatus:
        return self._of_scopes[scope]

    @cached_property
    def condition(self) -> Condition:
        """The run's status, with all that is amiss."""
        return condition_of(self.record, self._standings)

    def of_effect(self, effect: Effect) -> str:
        """How an effect stands. Only an irreversible one has outcomes."""
        visit = self[self._unfinished[effect]] if effect in self._unfinished else "done"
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

    def has_doubt(self, scope: Scope) -> bool:
        """Whether a call in a child, or below it, is in doubt."""
        effects = (effect for step in scope.every_step() for effect in step.effects)
        return "in doubt" in map(self.of_effect, effects)

    def seconds(self, step: Step) -> float:
        """How long a step has been at work, finished or not. Time spent stopped does not count."""
        if (scope := self._unfinished.get(step)) is None:
            return step.seconds
        if self[scope] == "failed" and step.failures and scope.failed_at is not None:
            return max(self.record.events[scope.failed_at].at - step.started, 0)
        if scope.number and self[scope] in ("cancelled", "lost the race"):
            return max((effect.seconds for effect in step.effects), default=0)
        return max(_last_at_work(self.record) - step.started, 0)

    @cached_property
    def time_at_work(self) -> float:
        """The seconds that the run's steps have taken, without any wait for a person."""
        seconds = sum(map(self.seconds, self.record.top.visits))
        return max(seconds - _time_asking(self.record), 0)

    @property
    def totals(self) -> list[str]:
        """The run's steps, time at work, tokens and cost in words."""
        facts = [counted(len(self.record.top.steps), "step"), duration(self.time_at_work)]
        if tokens := self.record.usage.total_tokens:
            facts += counted(tokens, "token"), dollars(self.record.bill.cost)
        return facts

    def __str__(self) -> str:
        """The run's status, node, totals and problems, in one line."""
        status, warnings, problems = self.condition
        line: str = status
        if current := self.record.top.current:
            line += f" in {one_line(current.node, 60)}"
        if warnings:
            line += f", {', '.join(warnings)},"
        line += f" after {', '.join(self.totals)}"
        if problems:
            line += f": {'; '.join(one_line(problem, 400) for problem in problems)}"
        return line


def _statuses_of(
    record: Record, scopes: list[Scope], status: ShownStatus
) -> dict[Scope, ShownStatus]:
    """The status of each of these scopes, in a run that has this `status`."""
    statuses, waits = dict[Scope, ShownStatus](), _waits_within(record)
    awaited, losers = {record.top}, set[Scope]()
    for scope in scopes:  # a caller comes before its children
        if (step := scope.current) is None:
            statuses[scope] = "no answer" if has_no_answer(scope) else "done"
            continue
        if scope in awaited:
            awaited.update(step.children)
        if scope.lost_race:
            losers.update(scope.walk())
        if scope in losers:
            statuses[scope] = "lost the race"
        elif scope is record.top:
            statuses[scope] = status
        elif len(step.failures) > step.activity.retries + step.activity.recoveries:
            statuses[scope] = "failed"
        elif scope not in awaited or record.status == "failed":
            statuses[scope] = "cancelled"
        else:
            statuses[scope] = waits.get(scope, "paused") if record.status == "paused" else status
    return statuses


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


def _last_at_work(record: Record) -> float:
    """When a run stopped, or else when it last did anything."""
    stop = None
    for event in reversed(record.events):
        if isinstance(event, RunStopped):  # it may have been cancelled long after it first stopped
            stop = event.at
        elif not isinstance(event, EventReceived | QuestionAnswered | CodeChanged):
            break
    return stop or event.at


def _time_asking(record: Record) -> float:
    """The seconds that a run waited for a person without stopping, as it does at a terminal."""
    asked, waits = dict[str, float](), []
    for event in record.events if record.questions else ():
        if isinstance(event, QuestionAsked) and event.waits_for == "person":
            asked[event.id] = event.at
        elif isinstance(event, QuestionAnswered) and event.id in asked:
            waits.append((asked.pop(event.id), event.at))
        elif isinstance(event, RunStopped | RunResumed):
            asked.clear()
    seconds = counted_to = 0.0
    for start, end in sorted(waits):  # they may overlap
        seconds += max(end - max(start, counted_to), 0)
        counted_to = max(counted_to, end)
    return seconds
