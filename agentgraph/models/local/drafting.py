"""Guessing a reply's next tokens from the text so far, for the network to check in one pass.

A pass costs little more for ten tokens than for one, since either way it reads all the weights.
Replies repeat much of their prompt, such as names, numbers and the shape of a call.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from llguidance import LLMatcher

_LONGEST_MATCH = 8
_MOST_CANDIDATES = 8
# A draft ends where its chance of being right no longer pays for the tokens in it.
_LEAST_CHANCE = 0.2


class Drafter:
    """Knows the tokens of a prompt and of its reply so far."""

    def __init__(self, prompt: Iterable[int]) -> None:
        self._tokens: list[int] = []
        self._followers: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for token in prompt:
            self.add(token)

    def add(self, token: int) -> None:
        """Note the next token."""
        for ending in _endings(self._tokens):
            self._followers[ending].append(token)
        self._tokens.append(token)

    def draft(self, matcher: LLMatcher) -> list[int]:
        """What may come next: each time what the grammar forces, or what last followed the same text."""
        matcher, draft, chance = matcher.deep_copy(), list[int](), 1.0
        while not matcher.is_stopped():
            if not (tokens := matcher.compute_ff_tokens()):
                tokens, own_chance = self._guess(draft, matcher)
                chance *= own_chance
            if chance < _LEAST_CHANCE or not matcher.consume_tokens(tokens):
                break
            draft += tokens
        return draft

    def _guess(self, draft: list[int], matcher: LLMatcher) -> tuple[list[int], float]:
        """A token that the grammar allows, and its chance: higher after a long match that never varied."""
        for ending in _endings(self._tokens[-_LONGEST_MATCH:] + draft):
            recent = self._followers.get(ending, [])[-_MOST_CANDIDATES:]
            if allowed := [token for token in recent if matcher.validate_tokens([token])]:
                share = allowed.count(allowed[-1]) / len(allowed)
                return allowed[-1:], share * len(ending) / (len(ending) + 1)
        return [], 0


def _endings(tokens: list[int]) -> Iterator[tuple[int, ...]]:
    """The last few tokens, then ever fewer of them."""
    return (tuple(tokens[-n:]) for n in range(min(len(tokens), _LONGEST_MATCH), 0, -1))
