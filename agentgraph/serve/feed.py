"""A journal as its run's caller sees it: text, progress, tool calls and stops, each once."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json

from agentgraph import Agent
from agentgraph.agent.display import ASIDE
from agentgraph.journal import events as ev
from agentgraph.serve.served import Served

Item = tuple[str, dict[str, Any]]


@dataclass
class _Visit:
    """What one visit to a node has emitted. A node that runs again emits it all again."""

    texts: dict[str, tuple[str, int]] = field(default_factory=dict)  # an id and a length, by key
    sent: dict[str, int] = field(default_factory=dict)  # a hash, by place
    is_retrying: bool = False


class Feed:
    """Takes every event of a run in order.

    The caller gets models' text from the `stream` nodes, and from the children that those call.
    An agent that `streams_replies` adds its own, and nothing of its sub-agents'.
    """

    def __init__(self, served: Served) -> None:
        self._served = served
        self._node: str | None = None  # that the run itself is in
        self._visits: defaultdict[int, _Visit] = defaultdict(_Visit)
        self._calls: dict[str, bool] = {}  # whether each that was shown has its result, by id

    def items_for(self, event: ev.Stored) -> list[Item]:
        """What to send for the next event."""
        item = self._item_for(event) if self._is_for_the_caller(event) else None
        if isinstance(event, ev.StepFinished) and not event.scope and self._served.shown_tools:
            return list(self._tool_items(event))
        return [item] if item else []

    def _item_for(self, event: ev.Stored) -> Item | None:
        visit = self._visits[event.scope]
        match event:
            case ev.Emitted(key=str(key)) if key:
                return _text(visit, key, event)
            case ev.Emitted():
                if event.place:
                    then = visit.sent.get(event.place)
                    now = visit.sent[event.place] = hash(to_json([event.data, event.text]))
                    # A retry may have something new to say, such as that it is one.
                    if then is not None and (then == now or not visit.is_retrying):
                        return None
                if event.key is not None:  # an `Update` of the node's own making
                    return "text", {"id": str(event.seq), "text": event.text}
                return "progress", {"data": event.data}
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
        is_named = self._node in self._served.streamed_nodes
        match event:
            case ev.RunStarted(node=node) | ev.CodeChanged(node=node) if not event.scope:
                self._node = node
            case ev.StepFinished() if not event.scope:
                self._node = event.target
            case ev.Emitted(key=str()) if event.data == ASIDE:
                return is_named and not event.scope
            case ev.Emitted() if event.scope:
                is_a_graphs = not isinstance(self._served.subject, Agent)
                return is_named or (event.key is None and is_a_graphs)
            case ev.Emitted(key=str(key)) if key:
                return is_named or self._served.streams_replies
        return True

    def _tool_items(self, event: ev.StepFinished) -> Iterator[Item]:
        """Calls and results as they enter the history, so that any node has had its say on a result."""
        for change in event.patch:
            added = change.get("value") if change["path"] == ["messages"] else None
            for message in added or ():
                for call in message.get("tool_calls", ()):
                    if call["name"] in self._served.shown_tools and call["id"] not in self._calls:
                        self._calls[call["id"]] = False
                        yield "tool_call", {n: call[n] for n in ("id", "name", "arguments")}
                if self._calls.get(id := message.get("tool_call_id")) is False:
                    self._calls[id] = True
                    # An error's text stays on the server, as a run's does.
                    is_error = bool(message.get("is_error"))
                    text = "" if is_error else message.get("text", "")
                    yield "tool_result", {"id": id, "text": text, "is_error": is_error}


def _text(visit: _Visit, key: str, event: ev.Emitted) -> Item | None:
    if not event.text:
        return None
    id, length = visit.texts.get(key, (str(event.seq), 0))
    # A reply that comes from the journal is emitted whole, though some of it may have been sent.
    text = event.text if event.more else event.text[length:]
    visit.texts[key] = id, length + len(text)
    return ("text", {"id": id, "text": text}) if text else None
