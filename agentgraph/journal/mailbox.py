"""The events that were sent to a run, and which of them a node has yet to read."""

from agentgraph.journal.events import EventReceived
from agentgraph.journal.steps import Question


class Mailbox:
    """`count` is how many have come, repeats included. `rejected` has the reasons by key."""

    __slots__ = ("_names", "_unread", "count", "keys", "rejected")

    def __init__(self) -> None:
        self.count = 0
        self.keys: set[str] = set()
        self.rejected: dict[str, str] = {}
        self._unread: dict[str, dict[int, EventReceived]] = {}
        self._names: dict[int, str] = {}

    def put(self, event: EventReceived) -> None:
        """Keep `event`, unless it is a repeat."""
        self.count = event.number
        if event.key not in self.keys:
            self.keys.add(event.key)
            self.rejected.pop(event.key, None)
            self._unread.setdefault(event.name, {})[event.number] = event
            self._names[event.number] = event.name

    def next_for(self, question: Question) -> EventReceived | None:
        """The oldest unread event that `question` waits for, and that came before its deadline."""
        unread = self._unread.get(question.event or "", {}).values()
        return next((event for event in unread if not question.is_overdue(event.sent_at)), None)

    def take(self, number: int) -> EventReceived:
        """Count an event as read."""
        return self._unread[self._names.pop(number)].pop(number)

    def reject(self, number: int, reason: str) -> None:
        """Drop an event. Its key is free again, for the sender to mend it."""
        key = self.take(number).key
        self.keys.remove(key)
        self.rejected[key] = reason

    def unread(self) -> list[EventReceived]:
        """Those that no node has read, oldest first."""
        return [self._unread[name][number] for number, name in self._names.items()]
