"""Answering one request: prompt in, tokens chosen under a grammar, reply out. It all blocks."""

import codecs
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llguidance.hf
import torch
from llguidance import LLMatcher
from torch import Tensor
from transformers import AutoTokenizer

from agentgraph.errors import ModelError
from agentgraph.journal.usage import Usage
from agentgraph.models.base import Finish, OnText, Reply, Request, callable_tools
from agentgraph.models.errors import TOO_LONG
from agentgraph.models.local.download import first_line
from agentgraph.models.local.grammar import ReplySplitter, reply_grammar
from agentgraph.models.local.network import CachedNetwork, is_quick_in_bulk, load_network
from agentgraph.models.local.prompt import ChatFormat, ChatItem
from agentgraph.models.messages import Message, ToolCall

_LONGEST_MATCH = 8
_MOST_CANDIDATES = 8
# A draft ends where its chance of being right no longer pays for the tokens in it.
_LEAST_CHANCE = 0.2


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen, and how many."""

    max_tokens: int
    temperature: float
    seed: int | None


class Generator:
    """A loaded model. It answers one request at a time."""

    def __init__(self, folder: Path, device: str) -> None:
        self._tokenizer = _load_tokenizer(folder)
        network = load_network(folder, device)
        config = network.config.get_text_config()
        self._network = CachedNetwork(network)
        self._drafts = self._network.can_go_back and is_quick_in_bulk(network)
        self._window: int = (
            getattr(config, "max_position_embeddings", None) or self._tokenizer.model_max_length
        )
        ends = network.generation_config.eos_token_id
        ends = [self._tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
        self._end_tokens = [token for token in dict.fromkeys(ends) if token is not None]
        self._vocabulary = llguidance.hf.from_tokenizer(
            self._tokenizer, max(config.vocab_size, len(self._tokenizer)), self._end_tokens
        )
        self._special_ids = {
            token.content: token_id
            for token_id, token in self._tokenizer.added_tokens_decoder.items()
            if token.special or self._vocabulary.is_special_token(token_id)
        }
        self._format = ChatFormat(self._apply_template, self._special_ids)

    def reply(
        self, request: Request, sampling: Sampling, on_text: OnText, checkpoint: Callable[[], None]
    ) -> Reply:
        """Answer `request`. `checkpoint` is called often, and may raise to stop the work."""
        prompt = self._encode(request)
        matcher = self._matcher(request)
        cached = self._network.rewind(prompt)
        limit = min(sampling.max_tokens, self._window - len(prompt))

        syntax = self._format.syntax
        splitter = ReplySplitter(syntax.marker if callable_tools(request) else None)
        decoder = codecs.getincrementaldecoder("utf-8")("replace")  # A token may end mid-character.
        written, ended = 0, False
        calls: tuple[ToolCall, ...] = ()
        for token in self._tokens(prompt, cached, matcher, sampling, checkpoint):
            written += 1
            ended = token in self._end_tokens
            if not ended:
                on_text(splitter.feed(decoder.decode(self._vocabulary.decode_bytes([token]))))
                calls = syntax.before_repeat(splitter.markup)
            if ended or calls or written == limit:
                break

        usage = Usage(len(prompt), written, cached_input_tokens=cached)
        if not (ended or calls):
            end: Finish = "length" if limit == sampling.max_tokens else "context_window"
            return Reply(Message("assistant", splitter.text), usage, end)
        on_text(splitter.flush())
        calls = calls or (syntax.read(splitter.markup) if splitter.markup else ())
        finish: Finish = "tool_calls" if calls else "stop"
        return Reply(Message("assistant", splitter.text, calls), usage, finish)

    def _apply_template(
        self, turns: list[ChatItem], tools: list[ChatItem] | None, open_turn: bool
    ) -> str:
        text: str = self._tokenizer.apply_chat_template(
            turns, tools, add_generation_prompt=open_turn, tokenize=False, enable_thinking=False
        )
        return text

    def _encode(self, request: Request) -> list[int]:
        prompt = [
            token
            for piece in self._format.render(request)
            for token in self._tokenizer.encode(piece, add_special_tokens=False, verbose=False)
        ]
        if len(prompt) >= self._window:
            raise ModelError(
                f"The prompt has {len(prompt)} tokens, and the model's context window holds "
                f"{self._window}. Shorten the history or the tool results.",
                code=TOO_LONG,
            )
        return prompt

    def _matcher(self, request: Request) -> LLMatcher:
        grammar = reply_grammar(request, self._format.syntax, self._special_ids)
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
        _check(matcher)
        return matcher

    def _tokens(
        self,
        prompt: list[int],
        cached: int,
        matcher: LLMatcher,
        sampling: Sampling,
        checkpoint: Callable[[], None],
    ) -> Iterator[int]:
        """The reply's tokens. Those that the grammar forces, or a draft foresaw, cost no pass."""
        randomness = torch.Generator()
        randomness.manual_seed(randomness.seed() if sampling.seed is None else sampling.seed)
        drafter, unread = Drafter(prompt if self._drafts else ()), prompt[cached:]
        # The tokens that the network has read ahead, and the logits before each and after the last.
        draft: list[int] = []
        ahead: list[Tensor] = []
        while not matcher.is_stopped():
            if not (tokens := matcher.compute_ff_tokens()):
                if not ahead:
                    draft = drafter.draft(matcher) if self._drafts else []
                    draft = draft[: self._window - self._network.length - len(unread)]
                    ahead = list(self._network.read(unread + draft, len(draft) + 1, checkpoint))
                    unread = []
                mask = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)
                logits = ahead[0].masked_fill(mask[: len(ahead[0])] == 0, -torch.inf)
                tokens = [_choose(logits, sampling.temperature, randomness)]
            matcher.consume_tokens(tokens)
            _check(matcher)
            for token in tokens:
                if draft[:1] == [token]:
                    del draft[0], ahead[0]
                else:
                    self._network.take_back(len(draft))
                    draft, ahead = [], []
                    unread.append(token)
                drafter.add(token)
                yield token
        yield self._end_tokens[0]


def _load_tokenizer(folder: Path) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if not tokenizer.chat_template:
        raise ValueError("it has no chat template, so choose an instruction-tuned model")
    return tokenizer


def _choose(logits: Tensor, temperature: float, randomness: torch.Generator) -> int:
    if temperature == 0:
        return int(logits.argmax())
    chances = torch.softmax((logits - logits.max()).double() / temperature, dim=0)
    return int(torch.multinomial(chances, 1, generator=randomness))


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise ModelError(
            f"The local model cannot be held to a schema ({first_line(matcher.get_error())}). "
            "Correct or simplify the tools' parameters or the response format."
        )


class Drafter:
    """Guesses a reply's next tokens from the text so far, for the network to check in one pass.

    A pass costs little more for ten tokens than for one, since either way it reads all the weights.
    Replies repeat much of their prompt, such as names, numbers and the shape of a call.
    """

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
