"""A run as the JSON that the viewer reads.

States and effects' arguments stay patches, which the browser applies when asked. Written out, a
conversation's requests would cost the square of its length. What a run inherits is left out, since it
may hold what the run has dropped, and a page is made to be passed on.
"""

from typing import Any

from agentgraph.journal.fold import Record
from agentgraph.journal.steps import Effect, Question, Scope, Step
from agentgraph.state.patch import whole
from agentgraph.view.effects import ArgumentReader, kind_of, shown_effects
from agentgraph.view.facts import edge_of, node_of, statuses_of, totals
from agentgraph.view.marking import run_diagram
from agentgraph.view.regions import Region
from agentgraph.view.wording import duration


def run_document(record: Record) -> dict[str, Any]:
    """All that the viewer shows of a run. `tracks` is keyed by scope, and 0 is the run's own."""
    from agentgraph.view.dot import to_dot, to_svg

    region = Region(record.top.shape).add(record)
    writer = _Writer(record)
    writer.add_track(record.top, region)
    parent, name = record.start.parent, record.top.shape.name
    return {
        "id": record.id,
        "graph": name,
        "status": record.status,
        "error": record.error and str(record.error),
        "totals": totals(record),
        "started": record.start.at,
        "parent": parent and {"id": parent.id, "step": parent.step},
        "events": len(record.events),
        "svg": to_svg(to_dot(run_diagram(record, region), for_viewer=True), name),
        "tracks": writer.scopes,
        "arguments": writer.arguments,
    }


class _Writer:
    def __init__(self, record: Record) -> None:
        self.scopes: dict[int, dict[str, Any]] = {}
        # Each is a patch on an earlier entry (`after`), or else on nothing.
        self.arguments: list[dict[str, Any]] = []
        self._indexes: dict[Effect, int] = {}
        self._reader = ArgumentReader()
        self._statuses = statuses_of(record)

    def add_track(self, scope: Scope, region: Region) -> None:
        self.scopes[scope.number] = {
            "key": scope.key,
            "graph": scope.shape.name,
            "status": self._statuses[scope],
            "prologues": scope.prologues | {0: whole(scope.state_before(0))},
            "steps": [self._step(scope, step, region) for step in scope.visits],
        }

    def _step(self, scope: Scope, step: Step, region: Region) -> dict[str, Any]:
        name = node_of(scope, step)
        for child in step.children:
            self.add_track(child, region.child(name, child.shape))
        parts: dict[str, Any] = {
            "edge": step.edge,
            "target": step.target,
            "patch": step.patch,
            "error": step.error and str(step.error),
            "failures": [str(failure) for failure in step.failures],
            "effects": [self._effect(effect) for effect in shown_effects(step)],
            "questions": [_question(question) for question in step.questions],
            "children": [child.number for child in step.children],
            "tokens": step.usage.total_tokens,
        }
        if step is not scope.current:
            parts |= {"arrow": region.edge_id(edge_of(scope, step)), "time": duration(step.seconds)}
        return {"node": step.node, "box": region.node_id(name)} | {
            key: value for key, value in parts.items() if value
        }

    def _effect(self, effect: Effect) -> dict[str, Any]:
        return {
            "kind": kind_of(effect, self._reader.read(effect)),
            "key": effect.key,
            "name": effect.name,
            "status": effect.status,
            "arguments": self._index_of(effect),
            "result": effect.result,
            "errors": [str(failure) for failure in effect.errors],
            "tries": effect.starts,
            "time": duration(effect.seconds),
            "usage": effect.usage,
        }

    def _index_of(self, effect: Effect) -> int:
        chain = []
        link: Any = effect
        while isinstance(link, Effect) and link not in self._indexes:
            chain.append(link)
            link = link.base
        for link in reversed(chain):
            self._indexes[link] = len(self.arguments)
            self.arguments.append(
                {"after": self._indexes[link.base], "patch": link.patch}
                if isinstance(link.base, Effect)
                else {"patch": whole(link.arguments)}
            )
        return self._indexes[effect]


def _question(question: Question) -> dict[str, Any]:
    asked: dict[str, Any] = {"id": question.id, "prompt": question.prompt, "about": question.about}
    asked |= {
        name: getattr(question, name)
        for name in ("key", "waits_for", "event", "deadline", "expired")
    }
    if not question.answered:
        return asked
    return asked | {"answer": question.answer, "by": question.answered_by}
