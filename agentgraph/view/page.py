"""The viewer: one HTML file that loads nothing, and the JSON document that its scripts show.

States and effects' arguments stay patches, which the browser applies when asked. Written out, a
conversation's requests would cost the square of its length. What a run inherits is left out, since it
may hold what the run has dropped, and a page is made to be passed on.
"""

import base64
import hashlib
import html
from collections import Counter, defaultdict
from collections.abc import Iterable
from importlib.resources import files
from itertools import pairwise
from typing import Any
from zlib import crc32

from pydantic_core import to_json

from agentgraph.journal import events as ev
from agentgraph.journal.events import CodeChanged, EffectStarted, RaceDecided
from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Effect, Mark, Question, Scope, Step
from agentgraph.journal.summary import problem_of
from agentgraph.state.copying import clone
from agentgraph.state.patch import apply, whole
from agentgraph.view.conversation import (
    ArgumentReader,
    Refusal,
    is_agent,
    is_unnamed,
    kind_of,
    model_of,
    refusals_in,
    shown_effects,
    tools_of,
)
from agentgraph.view.diagram import Region, run_diagram
from agentgraph.view.status import (
    NO_STANDINGS,
    Standings,
    edge_of,
    effect_status,
    focus_of,
    losers_in,
    node_of,
    question_status,
    race_lines,
    race_result,
    shown_tags,
    statuses_of,
    totals,
    unused_events,
    visit_status,
)
from agentgraph.view.text import error_json
from agentgraph.view.wording import one_line

_SCRIPTS = (
    *("dom.js", "words.js", "journal.js", "search.js", "messages.js", "errors.js", "calls.js"),
    *("step.js", "picture.js", "list.js", "timeline.js", "talk.js", "conversation.js"),
    *("totals.js", "waterfall.js", "toolbar.js", "detail.js", "viewer.js"),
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


def run_page(record: Record, standings: Standings = NO_STANDINGS) -> str:
    """The page that steps through a run."""
    script = read_assets("agentgraph.view", ["standalone.js"])
    return viewer_page(
        f"{record.top.shape.name} · run {record.id}", run_document(record, standings), script
    )


def notebook_frame(record: Record, standings: Standings) -> str:
    """That page in a frame, which keeps it and the notebook out of each other's reach."""
    return (
        f'<div><iframe title="Run {html.escape(record.id)}" sandbox="allow-scripts" '
        'style="width: 100%; height: 640px; border: 1px solid #8884; border-radius: 8px" '
        f'srcdoc="{html.escape(run_page(record, standings))}"></iframe></div>'
    )


Json = dict[str, Any]


def run_document(
    record: Record, standings: Standings = NO_STANDINGS, seen: int = 0, layout: int = 0
) -> Json:
    """All that the viewer shows of a run. `tracks` is keyed by scope, and 0 is the run's own.

    A reader who has `seen` some events, under the same `layout` of the picture, gets only the
    tracks and arguments that are new since then, and of each track the steps `from` an index on.
    """
    from agentgraph.view.dot import to_dot, to_svg

    region = Region(record.top.shape).add(record, standings=standings)
    if layout != (layout := _layout(record, region)):
        seen = 0
    writer = _Writer(record, standings, seen)
    writer.add_track(record.top, region)
    start, name, focus = record.start, record.top.shape.name, focus_of(record)
    return {
        "id": record.id,
        "graph": name,
        "status": writer.statuses[record.top],
        "problem": problem_of(record),
        "error": record.error and error_json(record.error),
        "focus": [focus.number, len(focus.visits) - 1],
        "totals": totals(record),
        "started": start.at,
        "last": writer.timing.since_start(record.events[-1].at),
        "stops": writer.timing.stops,
        "parent": start.parent and {"id": start.parent.id, "step": start.parent.step},
        "key": start.key,
        "thread": start.turn and start.turn.thread,
        "tags": shown_tags(start.tags),
        "unused_events": unused_events(record, most=3),
        "since": seen,
        "events": len(record.events),
        "layout": layout,
        "svg": to_svg(to_dot(run_diagram(record, region, standings), for_viewer=True), name),
        "tracks": writer.tracks,
        "arguments": _arguments(record, seen),
    }


def _layout(record: Record, region: Region) -> int:
    """A number that changes whenever the ids in the picture, or the nodes behind them, may have."""
    changes = sum(type(event) is CodeChanged for event in record.events)
    parts = [(part.id, part.shape.name, part.tools, part.nodes) for part in region.walk()]
    return crc32(ascii([changes, parts]).encode()) + 1


def _arguments(record: Record, seen: int) -> dict[int, Json]:
    """By the number of the event that starts an effect: a patch on an earlier entry, or on nothing."""
    entries: dict[int, Json] = {}
    latest: dict[str, int] = {}
    for event in record.events:
        if type(event) is EffectStarted:
            if event.seq < seen:
                pass
            elif event.series in latest:
                entries[event.seq] = {"after": latest[event.series], "patch": event.arguments}
            else:
                inherited = clone(record.inherited.arguments.get(event.series))
                entries[event.seq] = {"patch": whole(apply(inherited, event.arguments))}
            latest[event.series] = event.seq
    return entries


def spent(effect: Effect) -> dict[str, float] | None:
    """What a call used up. The page adds these numbers by name, and `spentText` words them."""
    if (usage := effect.usage) is None:
        return None
    return {
        "tokens": usage.total_tokens,
        "input": usage.input_tokens,
        "output": usage.output_tokens,
        "cached": usage.cached_input_tokens,
        "cost": float(effect.cost or 0),
        "unpriced": int(effect.cost is None),
    }


class _Writer:
    def __init__(self, record: Record, standings: Standings, seen: int) -> None:
        self.tracks: dict[int, Json] = {}
        self.statuses = statuses_of(record, standings)
        self.timing = Timing(record)
        self._reader = ArgumentReader()
        self._seen = seen
        self._open_races = defaultdict[Step | None, list[str]](list)
        for (number, _), line in race_lines(record).items():
            self._open_races[record.scopes[number].current].append(f"waits for {line}")
        self._losers: dict[Mark, RaceDecided] = {}

    def add_track(self, scope: Scope, region: Region) -> None:
        visits, first = scope.visits, len(scope.steps)
        while first and self.timing.last_events[scope.number, first - 1] >= self._seen:
            first -= 1
        if first == len(visits):
            return
        refusals = refusals_in(scope)
        prologues = {index: patch for index, patch in scope.prologues.items() if index >= first}
        # The input is sent again only if something has happened in the first step.
        if (
            first == 0
            and max(self.timing.last_events.get((scope.number, 0), 0), scope.seq) >= self._seen
        ):
            prologues[0] = whole(scope.state_before(0))
        else:
            prologues.pop(0, None)
        self.tracks[scope.number] = {
            "key": scope.key,
            "graph": scope.key if scope.number and is_unnamed(scope.shape) else scope.shape.name,
            "status": self.statuses[scope],
            "tools": tools_of(scope) if is_agent(scope.shape) else None,
            "prologues": prologues,
            "from": first,
            "steps": [self._step(scope, s, region, refusals.get(s, [])) for s in visits[first:]],
        }

    def _step(self, scope: Scope, step: Step, region: Region, refusals: list[Refusal]) -> Json:
        name, place = node_of(scope, step), (scope.number, step.index)
        written: Json = {
            "node": step.node,
            "box": region.node_id(name),
            "at": self.timing.begins[place],
        }
        if step is not scope.current:
            written["arrow"] = region.edge_id(edge_of(scope, step))
            written["end"] = self.timing.begins[scope.number, step.index + 1]
            written["seconds"] = round(step.seconds, 5)
        self._losers |= losers_in(step)
        if step is scope.current and scope in self._losers:
            written["end"] = self.timing.since_start(self._losers[scope].at)
        for child in step.children:
            self.add_track(child, region.child(name, child))
        failures = zip(step.failures, self.timing.failures.get(place, ()), strict=True)
        parts: Json = {
            "edge": step.edge,
            "target": step.target,
            "patch": step.patch,
            "error": step.error and error_json(step.error),
            "failures": [error_json(failure) | {"at": at} for failure, at in failures],
            "effects": self._effects(scope, step),
            "refusals": [refusal._asdict() for refusal in refusals],
            "questions": [self._question(question) for question in step.questions],
            "races": [*map(race_result, step.races), *self._open_races.get(step, ())],
            "children": [child.number for child in step.children],
        }
        return written | {key: value for key, value in parts.items() if value}

    def _effects(self, scope: Scope, step: Step) -> list[Json]:
        effects = [self._effect(scope, step, effect) for effect in shown_effects(step)]
        for effect, following in pairwise(effects if effects[1:] and is_agent(scope.shape) else ()):
            # An agent asks again under `key:2` when it cannot use a reply.
            if effect["kind"] == "model" and following["key"].startswith(
                f"{effect['key'].partition(':')[0]}:"
            ):
                effect["unusable"] = True
        return effects

    def _effect(self, scope: Scope, step: Step, effect: Effect) -> Json:
        parts: Json = {"model": model_of(effect), "spent": spent(effect), "doubt": effect.in_doubt}
        parts["lost"] = self._lost_at(effect)
        return {
            "kind": kind_of(effect, self._reader.read(effect)),
            "key": effect.key,
            "name": effect.name,
            "status": effect_status(effect, visit_status(scope, step, self.statuses)),
            "arguments": effect.seq,
            "result": effect.result,
            "errors": [error_json(failure) for failure in effect.errors],
            "tries": self.timing.tries[scope.number, step.index, effect.key, effect.digest],
        } | {name: part for name, part in parts.items() if part}

    def _lost_at(self, mark: Mark) -> float | None:
        race = self._losers.get(mark)
        return self.timing.since_start(race.at) if race else None

    def _question(self, question: Question) -> Json:
        names = ("id", "prompt", "about", "key", "waits_for", "event", "deadline", "expired")
        asked = {name: getattr(question, name) for name in names}
        asked["at"] = self.timing.since_start(question.asked_at)
        asked |= {"status": question_status(question), "lost": self._lost_at(question)}
        if question.answered_at is None:
            return asked
        end = self.timing.since_start(question.answered_at)
        return asked | {"answer": question.answer, "by": question.answered_by, "end": end}


Place = tuple[int, int]  # a scope's number and a step's index


class Timing:
    """Times in seconds since the run began. An interval that has not ended has None for its end."""

    def __init__(self, record: Record) -> None:
        self._start = record.start.at
        self.begins: dict[Place, float] = {(0, 0): 0.0}
        self.last_events: dict[Place, int] = {}
        self.failures: defaultdict[Place, list[float]] = defaultdict(list)
        # By place, key and digest: each try's start, its end, and whether it raised.
        self.tries: defaultdict[tuple[int, int, str, str], list[list[Any]]] = defaultdict(list)
        self.stops: list[list[Any]] = []  # when the run stopped, when it went on, and its status
        self._indexes = Counter[int]()
        before: ev.Stored = record.start
        for event in record.events:
            self._take(event, before)
            before = before if isinstance(event, ev.EventReceived | ev.QuestionAnswered) else event

    def since_start(self, at: float) -> float:
        """A time of the journal's."""
        return round(at - self._start, 5)

    def _take(self, event: ev.Stored, before: ev.Stored) -> None:
        place, at = (event.scope, self._indexes[event.scope]), self.since_start(event.at)
        self.last_events[place] = event.seq
        if type(event) is ev.StepFinished:
            self._indexes[event.scope] += 1
            self.begins[event.scope, place[1] + 1] = at
            return
        match event:
            case ev.ChildStarted():
                self.begins[event.child, 0] = at
            case ev.AttemptFailed():
                self.failures[place].append(at)
            case ev.EffectStarted():
                self.tries[*place, event.key, event.digest].append([at, None, False])
            case ev.EffectFinished() | ev.EffectFailed():
                has_raised = isinstance(event, ev.EffectFailed) and event.error is not None
                self.tries[*place, event.key, event.digest][-1][1:] = at, has_raised
            case ev.RunStopped() if not self._is_stopped:
                self.stops.append([at, None, event.status])
            case ev.RunResumed() if self._is_stopped:
                self.stops[-1][1] = at
            case ev.RunResumed():
                self.stops.append([self.since_start(before.at), at, "crashed"])

    @property
    def _is_stopped(self) -> bool:
        return bool(self.stops) and self.stops[-1][1] is None
