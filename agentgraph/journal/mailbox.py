"""The events that were sent to a run, and which of them a node has yet to read."""

from collections.abc import Iterable

from agentgraph.journal.events import EventReceived, encode
from agentgraph.journal.steps import Question


class Mailbox:
    """`count` is how many have come, repeats included. `rejected` has the reasons by name and key.

    `keys` has the unread events of each name and key, and none once one was read. A repeat is kept
    until then, since it may mend a first copy that turns out to have the wrong shape.

    After a snapshot, it knows of a key that was read before that only through `note_read`.
    """

    __slots__ = ("_events", "_sizes", "_unread", "count", "keys", "rejected", "unread_bytes")

    def __init__(self) -> None:
        self.count = self.unread_bytes = 0
        self.keys: dict[tuple[str, str], list[EventReceived]] = {}
        self.rejected: dict[tuple[str, str], str] = {}
        self._unread: dict[str, dict[int, EventReceived]] = {}
        self._events: dict[int, EventReceived] = {}
        self._sizes: dict[int, int] = {}

    def put(self, event: EventReceived) -> None:
        """Keep `event`, unless one with its name and key has been read."""
        self.count = event.number
        if self.keys.get((event.name, event.key)) != []:
            self._events[event.number] = event
            self._add(event)

    def note_read(self, name: str, key: str) -> None:
        """Learn that an event with this name and key was read before the snapshot."""
        self.keys.setdefault((name, key), [])

    def put_back(self, number: int) -> None:
        """Count an event that was read as unread again, in its old place."""
        self._add(event := self._events[number])
        self._unread[event.name] = dict(sorted(self._unread[event.name].items()))

    def _add(self, event: EventReceived) -> None:
        self.keys.setdefault((event.name, event.key), []).append(event)
        self.rejected.pop((event.name, event.key), None)
        self._unread.setdefault(event.name, {})[event.number] = event
        self.unread_bytes += self._sizes.setdefault(event.number, len(encode(event)))

    def _remove(self, event: EventReceived) -> None:
        self.unread_bytes -= self._sizes.pop(event.number)
        del self._unread[event.name][event.number]

    def named(self, name: str) -> Iterable[EventReceived]:
        """The unread events of one name, oldest first."""
        return self._unread.get(name, {}).values()

    def has_read(self, name: str, key: str) -> bool:
        """Whether a node has read the event with this name and key."""
        return self.keys.get((name, key)) == []

    def next_for(self, question: Question) -> EventReceived | None:
        """The oldest unread event that `question` waits for, and that came before its deadline."""
        unread = self.named(question.event or "")
        return next((event for event in unread if not question.is_overdue(event.sent_at)), None)

    def take(self, number: int) -> None:
        """Count an event as read, along with its repeats."""
        event = self._events[number]
        self.rejected.pop((event.name, event.key), None)
        copies = self.keys[event.name, event.key]
        while copies:
            self._remove(copies.pop())

    def reject(self, number: int, reason: str) -> None:
        """Drop an event. Its key is free again, for the sender to mend it."""
        self._remove(event := self._events[number])
        self.rejected[place := (event.name, event.key)] = reason
        self.keys[place].remove(event)
        if not self.keys[place]:
            del self.keys[place]

    def unread(self) -> list[EventReceived]:
        """Those that no node has read, oldest first."""
        events = (event for same in self._unread.values() for event in same.values())
        return sorted(events, key=lambda event: event.number)
