"""The outside of a run, as the engine meets it. Replay and the testing kit put in their own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from agentgraph.journal.steps import Question, Scope, Step
from agentgraph.state.codec import Codec


@dataclass(frozen=True, slots=True)
class Intent:
    """An effect that a node wants. `arguments` is JSON by parameter name; `result` stores its value."""

    key: str
    name: str
    digest: str
    arguments: dict[str, Any]
    idempotent: bool
    result: Codec


class Unanswered:
    """The type of `UNANSWERED`."""


UNANSWERED = Unanswered()


class Hooks:
    """The real hooks: effects run, waits take time, and answers come from people."""

    sleeps = True
    asks_responders = True

    def stand_in(self, scope: Scope, intent: Intent) -> Callable[[], Any] | None:
        """What to call in the place of an effect's own function, if anything."""
        return None

    def answer(self, scope: Scope, question: Question) -> Any:
        """An answer that is known beforehand, or `UNANSWERED`."""
        return UNANSWERED

    def entering(self, scope: Scope, step: Step) -> None:
        """A node is about to run. Raising `Suspend` here leaves it to the run's next owner."""

    def left(self, scope: Scope, step: Step) -> None:
        """A node's step was committed."""


NO_HOOKS = Hooks()
