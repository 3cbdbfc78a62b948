"""A journal as its run's caller sees it: text, progress and stops, each once."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from agentgraph import Agent
from agentgraph.journal import events as ev
from agentgraph.serve.served import Served

Item = tuple[str, dict[str, Any]]


@dataclass
class _Visit:
    """What one visit to a node has emitted. A node that runs again emits it all again."""

    texts: dict[str, tuple[str, list[str]]] = field(default_factory=dict)  # an id and pieces by key
    sent: dict[str | None, tuple[Any, str]] = field(default_factory=dict)  # by place
    is_retrying: bool = False


class Feed:
    """Takes every event of a run in order.

    A graph's caller gets models' text only from its `stream` nodes, and the children that those
    call. An agent's caller gets all that it says, and nothing of its sub-agents'.
    """

    def __init__(self, served: Served) -> None:
        self._is_an_agents = isinstance(served.subject, Agent)
        self._nodes = {served.subject.plan.name_of(node) for node in served.stream}
        self._node: str | None = None  # that the run itself is in
        self._visits: defaultdict[int, _Visit] = defaultdict(_Visit)

    def item_for(self, event: ev.Stored) -> Item | None:
        """What to send for the next event, if anything."""
        if not self._is_for_the_caller(event):
            return None
        visit = self._visits[event.scope]
        match event:
            case ev.Emitted(key=str(key)) if key:
                return _text(visit, key, event)
            case ev.Emitted():
                then, visit.sent[event.place] = (
                    visit.sent.get(event.place),
                    (event.data, event.text),
                )
                # A retry may have something new to say, such as that it is one.
                if (
                    event.place
                    and then
                    and (then == visit.sent[event.place] or not visit.is_retrying)
                ):
                    return None
                is_text = event.key is not None  # an `Update` of the node's own making
                return (
                    ("text", {"id": str(event.seq), "text": event.text})
                    if is_text
                    else ("progress", {"data": event.data})
                )
            case ev.EffectStarted() if event.key in visit.texts:
                return "retract", {"id": visit.texts.pop(event.key)[0]}
            case ev.StepFinished():
                del self._visits[event.scope]
            case ev.RunResumed() | ev.AttemptFailed():
                visit.is_retrying = isinstance(event, ev.AttemptFailed)
            case ev.RunStopped():
                return "stop", {"status": event.status}
        return None

    def _is_for_the_caller(self, event: ev.Stored) -> bool:
        if self._is_an_agents:
            return not event.scope
        match event:
            case ev.RunStarted(node=node) | ev.CodeChanged(node=node) if not event.scope:
                self._node = node
            case ev.StepFinished() if not event.scope:
                self._node = event.target
            case ev.Emitted(key=str(key)) if key or event.scope:
                return self._node in self._nodes
        return True


def _text(visit: _Visit, key: str, event: ev.Emitted) -> Item | None:
    if not event.text:
        return None
    id, pieces = visit.texts.setdefault(key, (str(event.seq), []))
    # A reply that comes from the journal is emitted whole, though some of it may have been sent.
    text = event.text if event.more else event.text[sum(map(len, pieces)) :]
    pieces.append(text)
    return ("text", {"id": id, "text": text}) if text else None
