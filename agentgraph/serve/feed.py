"""A journal as its run's caller sees it: text, progress and stops, each once."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json

from agentgraph.journal import events as ev

Item = tuple[str, dict[str, Any]]


@dataclass
class _Visit:
    """What one visit to a node has emitted. A node that runs again emits it all again."""

    texts: dict[str, tuple[str, list[str]]] = field(default_factory=dict)  # an id and pieces by key
    data: Counter[bytes] = field(default_factory=Counter)
    echoes: Counter[bytes] = field(default_factory=Counter)


class Feed:
    """Takes every event of a run in order. An agent's callers get `only_its_own`, not its sub-agents'."""

    def __init__(self, only_its_own: bool) -> None:
        self._only_its_own = only_its_own
        self._visits: defaultdict[int, _Visit] = defaultdict(_Visit)

    def item_for(self, event: ev.Stored) -> Item | None:
        """What to send for the next event, if anything."""
        if event.scope and self._only_its_own:
            return None
        visit = self._visits[event.scope]
        match event:
            case ev.Emitted(key=str(key)) if key:
                return _text(visit, key, event)
            case ev.Emitted():
                if visit.echoes[mark := to_json([event.data, event.text])]:
                    visit.echoes[mark] -= 1
                    return None
                visit.data[mark] += 1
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
                for again in self._visits.values():
                    again.echoes = again.data.copy()
            case ev.RunStopped():
                return "stop", {"status": event.status}
        return None


def _text(visit: _Visit, key: str, event: ev.Emitted) -> Item | None:
    if not event.text:
        return None
    id, pieces = visit.texts.setdefault(key, (str(event.seq), []))
    # A reply that comes from the journal is emitted whole, though some of it may have been sent.
    text = event.text if event.more else event.text[sum(map(len, pieces)) :]
    pieces.append(text)
    return ("text", {"id": id, "text": text}) if text else None
