"""Reading a reply of the Messages API."""

from dataclasses import dataclass, field

from agentgraph.journal.usage import Usage
from agentgraph.models.base import Finish, OnText
from agentgraph.models.hosted.failures import broke_off, ended_early, not_a_reply
from agentgraph.models.hosted.reader import CallDraft, Reader
from agentgraph.models.hosted.wire import (
    Json,
    arguments_text,
    as_dict,
    as_dicts,
    as_text,
    first_count,
    to_text,
)

_FINISHES: dict[str, Finish] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",
    "refusal": "refusal",
}
_GROWING_FIELDS = ("text", "thinking", "signature", "partial_json")


@dataclass
class _Block:
    """A content block as it began, and the pieces of each field that grows."""

    start: Json
    pieces: dict[str, list[str]] = field(default_factory=dict)

    def whole(self, name: str) -> str:
        return "".join(self.pieces.get(name, ()))


class AnthropicReader(Reader):
    """A whole block is read like one that starts with all its content."""

    has_think_tags = False

    def __init__(self, producer: str, on_text: OnText | None) -> None:
        super().__init__(producer, on_text)
        self._blocks: dict[str, _Block] = {}
        self._counts: Json = {}
        self._outline: list[Json] = []
        self._has_stopped = False

    def read_body(self, body: Json) -> None:
        if not isinstance(body.get("content"), list):
            raise not_a_reply(to_text(body))
        for index, block in enumerate(as_dicts(body["content"])):
            self._start(index, block)
        self._count(body)
        self._stop(body)

    def read_event(self, event: Json) -> None:
        match event.get("type"):
            case "message_start":
                self._count(as_dict(event.get("message")))
            case "content_block_start":
                self._start(event.get("index"), as_dict(event.get("content_block")))
            case "content_block_delta" if block := self._blocks.get(str(event.get("index"))):
                self._grow(block, as_dict(event.get("delta")))
            case "message_delta":
                self._count(event)
                if as_dict(event.get("delta")).get("stop_reason") and not self._has_stopped:
                    self._stop(event["delta"])
            case "message_stop":
                self.done = True

    def is_keep_alive(self, event: Json) -> bool:
        return event.get("type") == "ping"

    def check_stream(self) -> None:
        if not self._has_stopped:
            raise ended_early()

    def echo(self) -> list[Json]:
        """The thinking blocks, whole, among marks for the places of the text and the calls."""
        self.is_bound = any("thinking" in entry["type"] for entry in self._outline)
        return self._outline if self.is_bound else []

    def _start(self, index: object, start: Json) -> None:
        block = self._blocks[str(index)] = _Block(start)
        self._grow(block, start)

    def _grow(self, block: _Block, delta: Json) -> None:
        for name in _GROWING_FIELDS:
            if piece := as_text(delta.get(name)):
                block.pieces.setdefault(name, []).append(piece)
                if name == "text" and block.start.get("type") == "text":
                    self.add_text(piece)

    def _stop(self, ending: Json) -> None:
        reason = as_text(ending.get("stop_reason"))
        if reason == "schema_enforcement_failed":
            raise broke_off(reason)
        self._has_stopped, self.finish = True, _FINISHES.get(reason, "stop")
        for block in self._blocks.values():
            self._take(block)
        if self.finish == "refusal" and not any(e["type"] == "text" for e in self._outline):
            self.add_text(as_text(as_dict(ending.get("stop_details")).get("explanation")))

    def _take(self, block: _Block) -> None:
        start = block.start
        match start.get("type"):
            case "text":
                self._outline.append({"type": "text", "length": len(block.whole("text"))})
            case "tool_use" if self.finish != "refusal":  # which may stop a call half-way
                arguments = block.whole("partial_json") or arguments_text(start.get("input"))
                self.calls.append(
                    CallDraft(as_text(start.get("id")), as_text(start.get("name")), arguments)
                )
                self._outline.append({"type": "tool_use"})
            case "thinking":
                thought, signature = block.whole("thinking"), block.whole("signature")
                self.reasoning.append(
                    f"\n\n{thought}" if thought and any(self.reasoning) else thought
                )
                if signature:  # one that was cut off has none, and cannot go back
                    self._outline.append({**start, "thinking": thought, "signature": signature})
            case "redacted_thinking":
                self._outline.append(start)

    def _count(self, holder: Json) -> None:
        """Later counts replace earlier ones, and may leave some out."""
        counts = self._counts
        counts |= {name: value for name, value in as_dict(holder.get("usage")).items() if value}
        fresh, output, read, written = (
            first_count(counts.get(f"{name}_tokens"))
            for name in ("input", "output", "cache_read_input", "cache_creation_input")
        )
        self.usage = Usage(fresh + read + written, output, 0, read, written)
        by_lifetime = as_dict(counts.get("cache_creation"))
        self.written_for_an_hour = first_count(by_lifetime.get("ephemeral_1h_input_tokens"))
