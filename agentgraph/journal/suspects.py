"""The irreversible effects that a new one may repeat unawares.

They took place, or may have, without their node getting a result, or in a turn that was replaced.
"""

import json
from collections.abc import Iterable
from typing import Any

from agentgraph.journal.steps import Effect
from agentgraph.support.functions import agree


class Suspects:
    """Finds them by name and arguments, at a cost that does not grow with their number.

    `weighed` has the names whose doubt from an earlier run a person has answered in this one.
    """

    __slots__ = ("_by_name", "_by_seq", "weighed")

    def __init__(self) -> None:
        self.weighed: set[str] = set()
        self._by_name: dict[str, dict[str, dict[Effect, None]]] = {}
        self._by_seq: dict[int, Effect] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def add(self, effect: Effect) -> None:
        """Keep `effect`, if it is a suspect."""
        if effect.is_suspect and effect.seq not in self._by_seq:
            self.index(effect)

    def index(self, effect: Effect) -> None:
        """Keep `effect`, which is a suspect or has been one."""
        self._by_seq[effect.seq] = effect
        index = self._by_name.setdefault(effect.name, {})
        signs = effect.digest, effect.alias, effect.request, sign_of(effect.arguments)
        for sign in filter(None, (*signs, *effect.keys.values())):
            index.setdefault(sign, {})[effect] = None

    def all(self) -> Iterable[Effect]:
        """All that were kept, settled since or not. One that was tried again may come twice."""
        return self._by_seq.values()

    def like(self, name: str, signs: Iterable[str | None]) -> list[Effect]:
        """The suspects of that name that have one of these digests, signs or idempotency keys."""
        index, found = self._by_name.get(name, {}), dict[Effect, None]()
        for sign in index.keys() & signs:
            index[sign] = {effect: None for effect in index[sign] if effect.is_suspect}
            found |= index[sign]
        return sorted(found, key=lambda effect: effect.seq)

    def started_at(self, seq: int) -> list[Effect]:
        """The one that began with this event, if any."""
        return [self._by_seq[seq]] if seq in self._by_seq else []


def sign_of(arguments: dict[str, Any]) -> str:
    """Arguments as text that is the same whether they were passed by position or by keyword."""
    return json.dumps(arguments, sort_keys=True)


def replaced_call(state: dict[str, Any], name: str, arguments: Any) -> dict[str, Any] | None:
    """The entry that this call would repeat, among the `replaced_calls` in a run's own state."""
    for then in state.get("replaced_calls", ()):
        is_same = _overlap if then["shares"] == "one" else agree
        if then["name"] == name and (
            then["shares"] == "none" or is_same(then["arguments"], arguments)
        ):
            return then  # type: ignore[no-any-return]
    return None


def _overlap(then: Any, now: Any) -> bool:
    """Whether two calls' arguments agree in any one place, at any depth."""
    if isinstance(then, list) and isinstance(now, list) and then and now:
        return any(map(_overlap, then, now))
    if isinstance(then, dict) and isinstance(now, dict) and (names := then.keys() & now.keys()):
        return any(_overlap(then[name], now[name]) for name in names)
    return agree(then, now)
