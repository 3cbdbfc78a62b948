"""The irreversible effects that a new one may repeat unawares.

A *suspect* took place, or may have, without its node getting the result. `rules.decide` reads what
is kept here, and the fold keeps it up to date.
"""

import json
from collections.abc import Callable, Iterable
from typing import Any

from agentgraph.journal.events import QuestionAsked
from agentgraph.journal.steps import Effect, Question, Scope, Step

Site = tuple[str, ...]
"""A node, after the route to its graph. Every visit to that node has the same one."""


def site_of(scope: Scope, step: Step) -> Site:
    """The site of a visit."""
    return (*scope.route, step.node)


class Suspects:
    """A new call can repeat an earlier one in three ways, and each has an index.

    - By name and arguments, anywhere in the run: `like` finds those suspects.
    - By its key at the same node. `left` has what earlier visits left in doubt, and what they did
      without the state showing it, as when an error edge dropped their edits.
    - By an idempotency key. `open_keys` has the effect whose key the node's next visit must send.

    `in_doubt` also has the calls that are under way. `weighed` has the names whose doubt from an
    earlier run a person has answered in this one. No look-up costs more as the run grows.
    """

    __slots__ = ("_by_name", "_by_seq", "_stores_keys", "in_doubt", "left", "open_keys", "weighed")

    def __init__(self, format: int) -> None:
        self.left: dict[tuple[str, ...], Effect] = {}  # by site and key
        self.open_keys: dict[tuple[str, ...], Effect] = {}  # by site and the key's name
        self.in_doubt: dict[Effect, None] = {}
        self.weighed: set[str] = set()
        self._by_name: dict[str, dict[str, dict[Effect, None]]] = {}
        self._by_seq: dict[int, Effect] = {}
        self._stores_keys = format >= 3

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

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

    def senders_of(self, site: Site, keys: dict[str, str]) -> dict[str, Effect]:
        """For each of these idempotency keys that an earlier visit left open, the effect that sent it."""
        senders = ((name, self.open_keys.get((*site, name))) for name in keys)
        return {name: e for name, e in senders if e and e.keys[name] == keys[name]}

    def asked_about(self, site: Site, doubt: QuestionAsked) -> list[Effect]:
        """The effects that an answer to `doubt` settles. Formats 1 and 2 only describe them."""
        found = [left] if (left := self.left.get((*site, doubt.key))) else []
        if doubt.suspect is not None:
            return found + self.started_at(doubt.suspect)
        shown = doubt.about.get("effect"), doubt.about.get("arguments")
        doubts = (effect for effect in self.left.values() if effect.in_doubt)
        return found + [effect for effect in doubts if (effect.name, effect.arguments) == shown]

    def add(self, effect: Effect) -> None:
        """Keep `effect`, whose try is over, if it is a suspect."""
        if effect.is_suspect and effect.seq not in self._by_seq:
            self.index(effect)

    def index(self, effect: Effect) -> None:
        """Keep `effect`, which is a suspect or has been one."""
        self._by_seq[effect.seq] = effect
        index = self._by_name.setdefault(effect.name, {})
        signs = effect.digest, effect.alias, effect.request, sign_of(effect.arguments)
        for sign in filter(None, (*signs, *effect.keys.values())):
            index.setdefault(sign, {})[effect] = None

    def note_risk(self, effect: Effect) -> None:
        """Take in that `effect` has begun or ended a try."""
        if effect.in_doubt:
            self.in_doubt[effect] = None
        else:
            self.in_doubt.pop(effect, None)

    def end_visit(self, scope: Scope, step: Step, is_dropped: bool) -> None:
        """Keep what later visits must know. An error drops a node's edits, but not its effects."""
        site, opened = site_of(scope, step), dict[str, Effect]()
        for effect in step.effects:
            is_untold = effect.is_unseen or (is_dropped and effect.is_binding)
            if is_untold or effect.in_doubt:
                self.left[*site, effect.key] = effect
            elif not (self._stores_keys or effect.is_irreversible or effect.read_only):
                # Formats 1 and 2 do not say whether it sent an idempotency key, so it may have.
                if effect.risk == "in_doubt":
                    self.left[*site, effect.key] = effect
                elif effect.status == "done":
                    self.left.pop((*site, effect.key), None)
            if effect.status == "started":
                self.add(effect)
            for name, value in effect.keys.items():
                sender = self.open_keys.get((*site, name))
                if is_untold or effect.is_suspect:
                    opened[name] = effect
                elif sender and (sender.keys[name] != value or _completes(effect, sender)):
                    del self.open_keys[*site, name]
        self.open_keys |= {(*site, name): effect for name, effect in opened.items() if name}
        for child in step.children:
            if is_dropped or child.current:
                for visit in child.visits:
                    self.end_visit(child, visit, is_dropped=True)

    def clear_by_answer(self, scope: Scope, step: Step, doubt: Question) -> None:
        """A person's answer is being acted on, so the effects that it was about are not in doubt."""
        self.left.pop((*site_of(scope, step), doubt.key), None)
        self._clear([*step.activity.effects.get(doubt.key, ()), *doubt.suspects])
        if doubt.about.get("earlier_run"):
            self.weighed.add(doubt.about["effect"])

    def clear_by_keys(self, scope: Scope, step: Step, done: Effect) -> None:
        """The service took all the tries under the idempotency keys of `done` for one call."""
        earlier = self.like(done.name, done.keys.values())
        earlier += filter(None, [self.left.get((*site_of(scope, step), done.key))])
        same_key = step.activity.effects[done.key]
        self._clear([e for e in earlier if e in same_key or _completes(done, e)])

    def _clear(self, effects: list[Effect]) -> None:
        for effect in effects:
            effect.risk, effect.is_unseen = None, False
            self.in_doubt.pop(effect, None)
        if effects and self.left:
            self.left = {at: effect for at, effect in self.left.items() if effect not in effects}

    def rename(self, today: Callable[[Site], Site]) -> None:
        """Follow a migration that renamed nodes."""
        self.left = {today(at): effect for at, effect in self.left.items()}
        self.open_keys = {today(at): effect for at, effect in self.open_keys.items()}


def _completes(effect: Effect, earlier: Effect) -> bool:
    """Whether `effect` is done, and is the same request as `earlier` under the same keys."""
    is_same = effect.request == earlier.request and effect.keys == earlier.keys
    return is_same and effect.status == "done"


def sign_of(arguments: dict[str, Any]) -> str:
    """Arguments as text that is the same whether they were passed by position or by keyword."""
    return json.dumps(arguments, sort_keys=True)
