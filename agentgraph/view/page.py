"""The viewer: one HTML file that loads nothing, and the JSON document that its scripts show.

Every status, duration, cost and entry of the conversation is worked out here; the scripts lay them out.
States and effects' arguments stay patches, which the browser applies when asked. Written out, a
conversation's requests would cost the square of its length. What a run inherits is left out, since it
may hold what the run has dropped. An agent's earlier turns come from their own journals: see `turns`.
"""

import base64
import hashlib
import html
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from importlib.resources import files
from typing import Any, NamedTuple
from zlib import crc32

from pydantic_core import to_json

from agentgraph.journal import events as ev
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Effect, Mark, Question, Scope, Step
from agentgraph.state.copying import clone
from agentgraph.state.patch import apply, whole
from agentgraph.view.conversation import (
    Conversation,
    Json,
    Refusal,
    begins_round,
    is_agent,
    is_approval,
    model_of,
    name_of,
    refusals_in,
    reply_of,
    ruling_of,
    shown_effects,
    tools_of,
    verdict_of,
)
from agentgraph.view.diagram import Finding, Region, run_diagram
from agentgraph.view.status import (
    NO_STANDINGS,
    SETTLED,
    Standings,
    Statuses,
    edge_of,
    focus_of,
    losers_in,
    node_of,
    question_status,
    race_lines,
    race_result,
    shown_tags,
    tries_of,
    unused_events,
)
from agentgraph.view.text import error_json
from agentgraph.view.wording import counted, duration, one_line, spending

Lane = tuple[Any, ...]
_WAY = ("node", "edge", "target", "box", "arrow")
_INSIDE = "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}"
_LONGEST_GIST = 200
_SHARE_OF_STOPS = 0.25
_SCRIPTS = (
    *("dom.js", "buttons.js", "journal.js", "search.js", "messages.js", "errors.js", "calls.js"),
    *("step.js", "picture.js", "list.js", "timeline.js", "conversation.js"),
    *("waterfall.js", "toolbar.js", "detail.js", "viewer.js"),
)
_STYLES = ("base.css", "viewer.css", "conversation.css", "time.css")


def read_assets(package: str, names: Iterable[str]) -> str:
    """The files with these names in a package's `assets` folder, joined."""
    return "\n".join((files(package) / "assets" / name).read_text("utf-8") for name in names)


def viewer_page(
    title: str, data: Any, script: str, style: str = "", *, may_connect: bool = False
) -> str:
    """A page with the viewer, the `script` that starts it, and `data` as JSON for that script.

    The scripts share one scope. `may_connect` lets them call the page's own server.
    """
    script = f'"use strict";\n{read_assets("agentgraph.view", _SCRIPTS)}\n{script}'
    style = f"{read_assets('agentgraph.view', _STYLES)}\n{style}"
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    ) + ("; connect-src 'self'" if may_connect else "")
    # Without a `<`, nothing in the data can end its element.
    payload = to_json(data).decode().replace("<", "\\u003c")
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{html.escape(one_line(title, 120))}</title>
<style>{style}</style>
</head>
<body>
<noscript>This page needs JavaScript.</noscript>
<script type="application/json" id="data">{payload}</script>
<script>{script}</script>
</body>
</html>
"""


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def notebook_frame(id: str, page: str) -> str:
    """A run's page in a frame, which keeps it and the notebook out of each other's reach."""
    return (
        f'<div><iframe title="Run {html.escape(id)}" sandbox="allow-scripts" '
        'style="width: 100%; height: 640px; border: 1px solid #8884; border-radius: 8px" '
        f'srcdoc="{html.escape(page)}"></iframe></div>'
    )


def run_document(
    record: Record,
    standings: Standings = NO_STANDINGS,
    seen: int = 0,
    layout: int = 0,
    finding: Finding | None = None,
) -> Json:
    """All that the viewer shows of a run. `tracks` is keyed by scope, and 0 is the run's own.

    A reader who has `seen` some events, under the same `layout` of the picture, gets only the
    tracks and arguments that are new since then, and of each track's lists the items `from` an index on.
    """
    from agentgraph.view.dot import to_dot, to_svg

    statuses = Statuses(record, standings)
    region = Region(record.top.shape).add(statuses)
    if layout != (layout := _layout(record, region)):
        seen = 0
    writer = _TrackWriter(statuses, seen)
    writer.add_track(record.top, region, writer.timing.last)
    totals = _Totals(statuses, writer.timing, writer.conversation)
    if top := writer.tracks.get(0):
        top["rounds"] = totals.rounds(top["from"])
    start, name, focus = record.start, record.top.shape.name, focus_of(record)
    badges = statuses.condition.badges
    problems = [(text, "warning") for text in statuses.condition.problems]
    if record.error:
        problems[0] = problems[0][0], "error"
    if finding:
        badges = [("counterexample", "failed"), *((text, "cancelled") for text, _ in badges)]
        faults = ((f"FAULT in {node}: {text}", "warning") for _, node, text in finding.faults)
        problems[:0] = (finding.verdict, "error"), *faults
    return {
        "id": record.id,
        "graph": name,
        "status": statuses[record.top],
        "badges": badges,
        "problems": problems,
        "overdue": overdue_waits(record),
        "error": record.error and error_json(record.error),
        "focus": _row_id(focus, focus.visits[-1]),
        "slowest": totals.slowest,
        "dearest": totals.dearest,
        "totals": statuses.totals,
        "by_model": _longest_first(totals.models),
        "by_node": _longest_first(totals.nodes),
        "started": start.at,
        "scale": writer.timing.scale(statuses.time_at_work),
        "parent": start.parent and {"id": start.parent.id, "step": start.parent.step},
        "key": start.key,
        "thread": start.turn and start.turn.thread,
        "tags": shown_tags(start.tags),
        "unused_events": unused_events(record, most=3),
        "since": seen,
        "events": len(record.events),
        "layout": layout,
        "svg": to_svg(to_dot(run_diagram(statuses, region, finding), for_viewer=True), name),
        "ways": [dict(zip(_WAY, way, strict=True)) for way in writer.ways],
        "tracks": writer.tracks,
        "arguments": _arguments(record, seen),
    }


def overdue_waits(record: Record) -> int:
    """How many of a run's waits are past their deadline. This changes its page with no new event."""
    return sum(question.is_overdue(time.time()) for question in record.waits)


def talk_tracks(statuses: Statuses, with_history: bool) -> dict[int, Json]:
    """A document's `tracks`, with only what it takes to show the conversation."""
    writer = _TrackWriter(statuses, with_history=with_history)
    return {
        s.number: writer.heading(s) | {"talk": writer.talk(s)["items"]}
        for s in statuses.record.scopes
    }


def _row_id(scope: Scope, step: Step) -> str:
    """What a link calls a step."""
    return f"{scope.number}.{step.index}" if scope.number else str(step.index)


def _layout(record: Record, region: Region) -> int:
    """A checksum that changes when a reader needs the whole document again.

    That is when the picture's ids or nodes change, or an old step does since its doubt is settled.
    """
    changes = sum(type(event) is ev.CodeChanged for event in record.events)
    parts = [(part.id, part.shape.name, part.tools, part.nodes) for part in region.walk()]
    doubts = [
        effect.seq for effect in record.suspects.in_doubt if record.suspects.started_at(effect.seq)
    ]
    return crc32(ascii([changes, parts, doubts]).encode()) + 1


def _arguments(record: Record, seen: int) -> dict[int, Json]:
    """Effects' arguments by the `seq` of their start, each a `patch` on the entry that it comes `after`."""
    entries: dict[int, Json] = {}
    latest: dict[str, int] = {}
    for event in record.events:
        if type(event) is ev.EffectStarted:
            if event.seq >= seen and event.series in latest:
                entries[event.seq] = {"after": latest[event.series], "patch": event.arguments}
            elif event.seq >= seen:
                inherited = clone(record.inherited.arguments.get(event.series))
                entries[event.seq] = {"patch": whole(apply(inherited, event.arguments))}
            latest[event.series] = event.seq
    return entries


class _Try(NamedTuple):
    start: float
    end: float | None = None
    has_raised: bool = False


class _Timing:
    """When each thing happened, in seconds since the run began. The fold keeps only some lengths."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._start = record.start.at
        self.last = self.since_start(record.events[-1].at)
        self.last_events: dict[Step, int] = {}
        self.begins: dict[Step, float] = {}
        self.ends: dict[Step, float] = {}
        self.failures = defaultdict[Step, list[float]](list)
        self.lost_at: dict[Mark, float] = {}  # for those that lost a race
        self._tries: dict[int, list[_Try]] = {}  # by the `seq` of any of their starts
        self._read_steps()
        self._stops = self._read_stops()

    def _read_steps(self) -> None:
        coming = [iter(scope.visits) for scope in self._record.scopes]
        at_hand: dict[int, Step] = {}  # by scope
        calls = defaultdict[tuple[Step, str, str], list[_Try]](list)

        def begin(scope: int, at: float) -> None:
            if step := next(coming[scope], None):
                at_hand[scope], self.begins[step] = step, at
            else:
                del at_hand[scope]

        begin(0, 0.0)
        for event in self._record.events:
            if (step := at_hand.get(event.scope)) is None:
                continue
            self.last_events[step], at = event.seq, self.since_start(event.at)
            match event:
                case ev.StepFinished():
                    self.ends[step] = at
                    begin(event.scope, at)
                case ev.ChildStarted():
                    begin(event.child, at)
                case ev.AttemptFailed():
                    self.failures[step].append(at)
                case ev.EffectStarted():
                    self._tries[event.seq] = calls[step, event.key, event.digest]
                    self._tries[event.seq].append(_Try(at))
                case ev.EffectFinished() | ev.EffectFailed():
                    has_raised = isinstance(event, ev.EffectFailed) and event.error is not None
                    tries = calls[step, event.key, event.digest]
                    tries[-1] = _Try(tries[-1].start, at, has_raised)
        for step in self.begins:
            for mark, race in losers_in(step).items():
                self.lost_at[mark] = self.since_start(race.at)

    def _read_stops(self) -> list[tuple[float, float]]:
        """Each time that the run stopped, and when it went on."""
        stops, stop, latest = [], None, self._start
        for event in self._record.events:
            if type(event) is ev.RunStopped:
                stop = stop or event.at
            elif type(event) is ev.RunResumed:  # a run that crashed has no event for its stop
                stops.append((self.since_start(stop or latest), self.since_start(event.at)))
                stop = None
            if type(event) not in (ev.EventReceived, ev.QuestionAnswered):
                latest = event.at
        return [*stops, (self.since_start(stop), self.last)] if stop else stops

    def since_start(self, at: float) -> float:
        return round(at - self._start, 5)

    def tries(self, effect: Effect) -> list[_Try]:
        """An effect's calls. If it made none, since a person gave its result, that moment."""
        return self._tries[effect.seq][: tries_of(effect) or 1]

    def seconds(self, effect: Effect) -> float:
        """How long an effect's tries took together, as far as they have ended."""
        return sum(end - start for start, end, _ in self.tries(effect) if end is not None)

    def scale(self, at_work: float) -> Json:
        """How the waterfall lays out time. Stops `shrink`, or a day's wait would hide all work."""
        stopped = sum(end - start for start, end in self._stops)
        working = max(self.last - stopped, 1e-5)
        shrink = min(1, working * _SHARE_OF_STOPS / (stopped or 1))
        caption = f"{duration(at_work)} at work"
        if stopped > 0:
            caption += f", {duration(stopped)} stopped{' (drawn shorter)' * (shrink < 1)}"
        return {"stops": self._stops, "last": self.last, "shrink": shrink, "caption": caption}


class _TrackWriter:
    """Writes the steps and the conversation of each scope, as far as a reader has not `seen` them.

    Steps that have one node and one edge share a `way`. A step's `lanes` are its lines in the
    waterfall, each a name, a note and bars; a bar is its start, end, tone and tooltip.
    """

    def __init__(self, statuses: Statuses, seen: int = 0, with_history: bool = True) -> None:
        self._record = record = statuses.record
        self._statuses = statuses
        self._seen = seen
        self.timing = _Timing(record)
        self.conversation = Conversation(statuses, with_history)
        self.tracks: dict[int, Json] = {}
        self.ways: dict[tuple[str | None, ...], int] = {}
        self._known_facts: dict[Effect, Json] = {}
        self._open_races = defaultdict[Step | None, list[str]](list)
        for (number, _), line in race_lines(record).items():
            self._open_races[record.scopes[number].current].append(f"waits for {line}")

    def add_track(self, scope: Scope, region: Region, callers_end: float) -> None:
        """Add the tracks of a scope and its children to `tracks`, if they have anything new."""
        last_events, visits, first = self.timing.last_events, scope.visits, len(scope.steps)
        while first and last_events[visits[first - 1]] >= self._seen:
            first -= 1
        if first == len(visits):
            return
        prologues = {index: patch for index, patch in scope.prologues.items() if index >= first}
        # The input is sent again only if something has happened in the first step.
        if first == 0 and last_events.get(visits[0], scope.seq) >= self._seen:
            prologues[0] = whole(scope.state_before(0))
        else:
            prologues.pop(0, None)
        refusals = refusals_in(scope)
        steps = [
            self._step(scope, s, region, refusals.get(s, []), callers_end) for s in visits[first:]
        ]
        if (status := self._statuses[scope]) != "done":
            steps[-1]["badge"] = status
        parts = {"prologues": prologues, "from": first, "steps": steps}
        self.tracks[scope.number] = self.heading(scope) | parts | {"talk": self.talk(scope, first)}

    def heading(self, scope: Scope) -> Json:
        """What a track says of its scope as a whole."""
        return {
            "key": scope.key,
            "graph": name_of(scope),
            "status": self._statuses[scope],
            "tools": tools_of(scope) if is_agent(scope.shape) else None,
        }

    def talk(self, scope: Scope, first_step: int = 0) -> Json:
        """A scope's conversation as JSON, from the first entry that has changed since that step."""
        entries = self.conversation.entries[scope]
        talk = _tail(entries, [entry.pop("changed") >= first_step for entry in entries])
        for entry in talk["items"]:
            for part in (entry, *entry.get("calls", ())):
                if effect := part.get("effect"):
                    part["effect"] = self._facts(effect)
        return talk

    def _step(
        self, scope: Scope, step: Step, region: Region, refusals: list[Refusal], callers_end: float
    ) -> Json:
        name, is_finished = node_of(scope, step), step is not scope.current
        arrow = region.edge_id(edge_of(scope, step)) if is_finished else None
        way = step.node, step.edge, step.target, region.node_id(name), arrow
        took, end = duration(self._statuses.seconds(step)), self._end(scope, step, callers_end)
        note = took if is_finished else f"{self._statuses[scope]}, {took}"
        lanes = [self._step_lane(scope, step, end, note)]
        parts: Json = {"time": took, "patch": step.patch, "lanes": lanes}
        if refusals or not _only_returned(step):
            for child in step.children:
                self.add_track(child, region.child(name, child), end)
            parts |= self._activity(step, refusals)
            lanes += self._call_lanes(step, end)
        if not parts.get("gist") and step.patch:
            fields = dict.fromkeys(str((change["path"] or ["state"])[0]) for change in step.patch)
            parts["gist"] = f"changes {', '.join(fields)}"
        return {"way": self.ways.setdefault(way, len(self.ways))} | _not_empty(parts)

    def _activity(self, step: Step, refusals: list[Refusal]) -> Json:
        """What a step did through its context, and what went wrong."""
        effects = shown_effects(step)
        races = [*map(race_result, step.races), *self._open_races.get(step, ())]
        has_tokens = any(effect.usage and effect.usage.total_tokens for effect in effects)
        return {
            "badge": self._trouble(step, effects, refusals),
            "gist": self._gist(step, effects, races, refusals)[:_LONGEST_GIST],
            "spent": has_tokens and spending(effects),
            "error": step.error and error_json(step.error),
            "failures": [error_json(failure) for failure in step.failures],
            "effects": [self._effect(effect) for effect in effects],
            "refusals": [refusal._asdict() for refusal in refusals],
            "questions": [_question_json(self._record, question) for question in step.questions],
            "races": races,
            "children": [child.number for child in step.children],
        }

    def _effect(self, effect: Effect) -> Json:
        errors = [error_json(failure) for failure in effect.errors]
        return {
            "kind": self.conversation.kinds[effect],
            "key": effect.key,
            "name": effect.name,
            "arguments": effect.seq,
            **({"result": effect.result} if effect.status == "done" else {}),
            **self._facts(effect),
            **_not_empty({"ruling": ruling_of(effect), "errors": errors}),
        }

    def _facts(self, effect: Effect) -> Json:
        """What stands beside an effect's name. One that is plainly done has its time."""
        if effect not in self._known_facts:
            status, tries = self._statuses.of_effect(effect), tries_of(effect)
            parts = {
                "status": status,
                "model": model_of(effect),
                "spent": spending([effect]),
                "tries": tries > 1 and f"{tries} tries",
                "time": status == "done" and duration(self.timing.seconds(effect)),
                "unusable": effect in self.conversation.unusable,
                "lost": effect in self.timing.lost_at,
            }
            self._known_facts[effect] = _not_empty(parts)
        return self._known_facts[effect]

    def _trouble(self, step: Step, effects: list[Effect], refusals: list[Refusal]) -> str:
        """The word for the worst that went wrong in a step, if anything did."""
        words = {effect: self._statuses.of_effect(effect) for effect in effects}
        if "in doubt" in words.values() or any(map(self._statuses.has_doubt, step.children)):
            return "in doubt"
        if step.error:
            return "error"
        for effect, word in words.items():
            if word == SETTLED or (effect.errors and word != "done"):
                return word
        if refusals or not self.conversation.unusable.isdisjoint(effects):
            return refusals[0].status if refusals else "rejected"
        for child in step.children:
            if self._statuses[child] not in ("done", "lost the race"):
                return self._statuses[child]
        return "retried" if step.failures or any(tries_of(e) > 1 for e in effects) else ""

    def _gist(
        self, step: Step, effects: list[Effect], races: list[str], refusals: list[Refusal]
    ) -> str:
        """The most telling thing that a step did, in a few words."""
        if errors := [step.error] if step.error else step.failures:
            return str(errors[-1])
        kinds = self.conversation.kinds
        replies = [reply for e in effects if kinds[e] == "model" and (reply := reply_of(e))]
        return ", ".join(
            races
            or [ruling for e in effects if not replies and (ruling := ruling_of(e))]
            or [f"{call.name} did not run" for call in refusals]
            or [question.prompt for question in step.questions[:1] if question.prompt]
            or [reply["text"] for reply in replies if reply["text"]][:1]
            or [f"calls {call['name']}" for reply in replies for call in reply["tool_calls"]]
            or [effect.name for effect in effects]
            or [child.key for child in step.children[:9]]
        )

    def _end(self, scope: Scope, step: Step, callers_end: float) -> float:
        """When a step finished, lost a race or failed. Otherwise it lasts as long as its caller."""
        if step is not scope.current:
            return self.timing.ends[step]
        if self._statuses[scope] == "failed" and step.failures:
            return self.timing.failures[step][-1]
        return self.timing.lost_at.get(scope, callers_end)

    def _step_lane(self, scope: Scope, step: Step, end: float, note: str) -> Lane:
        start, bars = self.timing.begins[step], []
        for failed_at in self.timing.failures.get(step, ()):
            bars.append(_bar(start, failed_at, "failed"))
            start = failed_at
        note += f", {len(bars)} failed" if bars else ""
        if not bars or start != end:
            bars.append(_bar(start, end, "failed" if step.error else "step"))
        return f"{scope.key} {_INSIDE} {step.node}" if scope.number else step.node, note, *bars

    def _call_lanes(self, step: Step, end: float) -> list[Lane]:
        """A lane for each of a step's effects and waits, in the order in which they began."""
        lanes = [self._effect_lane(e, end) for e in shown_effects(step) if not ruling_of(e)]
        lanes += (self._wait_lane(question, end) for question in step.questions)
        return sorted(lanes, key=lambda lane: lane[2][0])

    def _effect_lane(self, effect: Effect, steps_end: float) -> Lane:
        tries, kind = self.timing.tries(effect), self.conversation.kinds[effect]
        if tries[-1].end is None or effect.is_given:
            notes = [self._statuses.of_effect(effect)]
        else:
            notes = [duration(self.timing.seconds(effect))]
        if len(tries) > 1:
            notes.append(f"{len(tries)} tries")
        if effect.usage and effect.usage.total_tokens:
            notes.append(counted(effect.usage.total_tokens, "token"))
        cut_off = self.timing.lost_at.get(effect, steps_end)
        bars = (
            _bar(start, cut_off if end is None else end, "failed" if has_raised else kind)
            for start, end, has_raised in tries
        )
        return model_of(effect) or effect.key, ", ".join(notes), *bars

    def _wait_lane(self, question: Question, end: float) -> Lane:
        start, note = self.timing.since_start(question.asked_at), ""
        if question in self.timing.lost_at:
            end, note = self.timing.lost_at[question], question_status(self._record, question)
        elif question.answered_at is not None:
            end = self.timing.since_start(question.answered_at)
        elif question.expired:
            end = min(max(self.timing.since_start(question.deadline or 0), start), end)
        else:
            note = question_status(self._record, question)
        what = question.event or ("a timer" if question.waits_for == "clock" else "an answer")
        return f"waits for {what}", note or duration(end - start), _bar(start, end, "wait")


def _only_returned(step: Step) -> bool:
    return not (
        step.effects or step.questions or step.children or step.races or step.failures or step.error
    )


def _bar(start: float, end: float, tone: str) -> tuple[float, float, str, str]:
    return start, end, tone, f"{duration(end - start)}, from {duration(start)}"


def _question_json(record: Record, question: Question) -> Json:
    names = ("id", "prompt", "about", "key", "waits_for", "event", "deadline")
    asked = {name: getattr(question, name) for name in names}
    asked |= {"status": verdict_of(record, question), "approval": is_approval(question)}
    if question.answered:
        asked |= {"answer": question.answer, "by": question.answered_by}
    return asked


def _not_empty(parts: Json) -> Json:
    return {name: part for name, part in parts.items() if part}


def _tail(items: list[Any], changed: list[bool]) -> Json:
    """The items from the first that has changed on, and its index."""
    first = changed.index(True) if True in changed else len(items)
    return {"from": first, "items": items[first:]}


@dataclass(slots=True)
class _Total:
    """A line of a table of totals. It links to the step `id`; `changed` is the last top step in it."""

    name: str
    id: str
    count: int = 0
    seconds: float = 0.0
    effects: list[Effect] = field(default_factory=list)
    changed: int = 0

    def add(self, seconds: float, effects: list[Effect]) -> None:
        self.count += 1
        self.seconds += seconds
        self.effects += effects

    def cells(self) -> list[str]:
        figures = f"{self.count:,}", duration(self.seconds), spending(self.effects)
        return [self.id, self.name, *figures]


class _Totals:
    """Where time and tokens went: by node, model and round, and the steps that took most of each."""

    def __init__(self, statuses: Statuses, timing: _Timing, conversation: Conversation) -> None:
        self._statuses = statuses
        self._timing = timing
        self._kinds = conversation.kinds
        self.nodes: dict[str, _Total] = {}
        self.models: dict[str, _Total] = {}
        self.slowest: str | None = None
        self.dearest: str | None = None
        self._rounds: list[_Total] = []
        self._longest = 0.0
        self._highest = Decimal(0), 0
        top = statuses.record.top
        for step in top.visits:
            if begins_round(step) and is_agent(top.shape):
                self._rounds.append(_Total(f"Round {len(self._rounds) + 1}", str(step.index)))
            self._add(top, step)
            if self._rounds:
                self._rounds[-1].add(statuses.seconds(step), [])
                self._rounds[-1].changed = step.index

    def rounds(self, first_step: int) -> Json:
        """An agent's rounds, from that of the step with this index on."""
        tail = _tail(self._rounds, [total.changed >= first_step for total in self._rounds])
        return tail | {"items": [total.cells() for total in tail["items"]]}

    def _add(self, scope: Scope, step: Step) -> None:
        """Count a step and its children."""
        id, effects = _row_id(scope, step), shown_effects(step)
        times = [self._timing.seconds(effect) for effect in effects]
        seconds = self._statuses.seconds(step)
        name = f"{name_of(scope)} {_INSIDE} {step.node}" if scope.number else step.node
        _total_for(self.nodes, name, id).add(seconds, effects)
        # A step that has children is as slow as they are, so only its own calls count.
        own = max(times, default=0) if step.children else seconds
        if own > self._longest:
            self.slowest, self._longest = id, own
        if effects:
            self._add_calls(id, effects, times)
        for child in step.children:
            for visit in child.visits:
                self._add(child, visit)

    def _add_calls(self, id: str, effects: list[Effect], times: list[float]) -> None:
        for effect, seconds in zip(effects, times, strict=True):
            if self._kinds[effect] == "model":
                model = model_of(effect) or "not recorded"
                _total_for(self.models, model, id).add(seconds, [effect])
        if self._rounds:
            self._rounds[-1].effects += effects
        cost = sum((effect.cost for effect in effects if effect.cost), Decimal(0))
        tokens = sum(effect.usage.total_tokens for effect in effects if effect.usage)
        if (cost, tokens) > self._highest:
            self.dearest, self._highest = id, (cost, tokens)


def _total_for(totals: dict[str, _Total], name: str, id: str) -> _Total:
    return totals.get(name) or totals.setdefault(name, _Total(name, id))


def _longest_first(totals: dict[str, _Total]) -> list[list[str]]:
    return [total.cells() for total in sorted(totals.values(), key=lambda total: -total.seconds)]
