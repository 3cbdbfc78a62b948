"""The events that were sent to a run, and which of them a node has yet to read."""

from agentgraph.journal.events import EventReceived, encode
from agentgraph.journal.steps import Question


class Mailbox:
    """`count` is how many have come, repeats included. `rejected` has the reasons by key.

    `keys` has the unread events of each key, and none once one was read. A repeat is kept until
    then, since it may mend a first copy that turns out to have the wrong shape.
    """

    __slots__ = ("_names", "_sizes", "_unread", "count", "keys", "rejected", "unread_bytes")

    def __init__(self) -> None:
        self.count = self.unread_bytes = 0
        self.keys: dict[str, list[EventReceived]] = {}
        self.rejected: dict[str, str] = {}
        self._unread: dict[str, dict[int, EventReceived]] = {}
        self._names: dict[int, str] = {}
        self._sizes: dict[int, int] = {}

    def put(self, event: EventReceived) -> None:
        """Keep `event`, unless one with its key has been read."""
        self.count = event.number
        if self.keys.get(event.key) != []:
            self.keys.setdefault(event.key, []).append(event)
            self.rejected.pop(event.key, None)
            self._unread.setdefault(event.name, {})[event.number] = event
            self._names[event.number] = event.name
            self.unread_bytes += self._sizes.setdefault(event.number, len(encode(event)))

    def next_for(self, question: Question) -> EventReceived | None:
        """The oldest unread event that `question` waits for, and that came before its deadline."""
        unread = self._unread.get(question.event or "", {}).values()
        return next((event for event in unread if not question.is_overdue(event.sent_at)), None)

    def take(self, number: int) -> None:
        """Count an event as read, along with its repeats."""
        key = self._unread[self._names[number]][number].key
        self.rejected.pop(key, None)
        while self.keys[key]:
            self._remove(self.keys[key].pop().number)

    def reject(self, number: int, reason: str) -> None:
        """Drop an event. Its key is free again, for the sender to mend it."""
        event = self._remove(number)
        self.rejected[event.key] = reason
        self.keys[event.key].remove(event)
        if not self.keys[event.key]:
            del self.keys[event.key]

    def _remove(self, number: int) -> EventReceived:
        self.unread_bytes -= self._sizes.pop(number)
        return self._unread[self._names.pop(number)].pop(number)

    def unread(self) -> list[EventReceived]:
        """Those that no node has read, oldest first."""
        return [self._unread[name][number] for number, name in self._names.items()]
