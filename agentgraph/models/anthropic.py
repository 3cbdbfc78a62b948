"""Claude, on the Messages API."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, Self, Unpack

from agentgraph.errors import ModelError
from agentgraph.journal.usage import Usage
from agentgraph.models.base import Finish, OnText, Request, ToolSpec
from agentgraph.models.errors import broke_off, not_a_reply
from agentgraph.models.hosted import HostedModel, HostedOptions, load_sdk
from agentgraph.models.json_values import (
    Json,
    arguments_text,
    as_dict,
    as_dicts,
    as_text,
    first_count,
    parse_object,
    to_text,
)
from agentgraph.models.messages import Document, Message, ToolCall
from agentgraph.models.quirks import Quirk
from agentgraph.models.request import (
    NO_TEXT,
    RequestBody,
    RequestOptions,
    RequestWriter,
    format_in_words,
    inline_data,
    joined_by_role,
    legal_name,
    split_system_prompt,
    with_instruction,
)
from agentgraph.models.response import CallDraft, ResponseReader
from agentgraph.models.schemas import inlined, object_schema, parts_of, portable
from agentgraph.models.settings import Endpoint, Provider

if TYPE_CHECKING:
    from agentgraph.models.transport import Transport

_BEDROCK = "bedrock-2023-05-31"
_LEAST_BUDGET = 1024
_USUAL_LIMIT = 16_000
_CHOICES = {"auto": {"type": "auto"}, "none": {"type": "none"}, "required": {"type": "any"}}
_FINISHES: dict[str, Finish] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "context_window",
    "refusal": "refusal",
}
_GROWING_FIELDS = ("text", "thinking", "signature", "partial_json")
_LONGEST_UNSTREAMED = 21_333


def _reply_limit(options: RequestOptions) -> int:
    """The API's required `max_tokens`, of which thinking takes its share."""
    return options.max_tokens or _USUAL_LIMIT + (
        options.thinking if type(options.thinking) is int else 0
    )


class AnthropicWriter(RequestWriter):
    """Writes requests for the Messages API.

    Each request begins as the one before did, which both the cache and thinking blocks depend on.
    """

    path = "/v1/messages"

    def write(self, request: Request, stream: bool) -> RequestBody:
        options, messages = self.options, request.messages
        schema = self._enforceable(request.response_format)
        if schema is None and request.response_format != "text":
            messages = with_instruction(messages, format_in_words(request.response_format))
        system, rest, last_hint = split_system_prompt(messages)
        offered, choice, hint = self.choice(request)
        hint = hint or last_hint
        rest = _with_distinct_ids(self.arranged(rest, hint))
        # All tools go, whatever the choice, so that the conversation begins as it did before.
        tools = self.encoded(request.tools or offered, self.tool_items)
        head = [*tools, to_text(system).encode()]
        history = self.history(rest, head)

        is_cached = options.cache and Quirk.NO_CACHE not in self.quirks
        mark: Json | None = {"type": "ephemeral"} if is_cached else None
        if mark and options.cache == "1h":
            mark["ttl"] = "1h"
        # With a mark of their own, the tools and the system prompt outlast a trimmed history.
        prompt = {"type": "text", "text": system} | ({"cache_control": mark} if mark else {})
        blocks = history
        if mark and Quirk.NO_AUTOMATIC_CACHE in self.quirks:
            last = b'%b,"cache_control":%b}' % (history[-1][:-1], to_text(mark).encode())
            blocks, mark = [*history[:-1], last], None
        is_least = options.thinking is False and Quirk.ALWAYS_THINKS in self.quirks
        output = {
            "effort": options.reasoning_effort or ("low" if is_least else None),
            "format": schema and {"type": "json_schema", "schema": schema},
        }
        fields = {
            "anthropic_version": _BEDROCK if Quirk.BEDROCK_VERSION in self.quirks else None,
            "model": options.name,
            "max_tokens": _reply_limit(options),
            "stream": stream or None,
            "system": [prompt] if system else None,
            "cache_control": mark,
            "thinking": self._thinking(rest),
            "tool_choice": choice and _CHOICES.get(choice, {"type": "tool", "name": choice}),
            "output_config": {name: value for name, value in output.items() if value} or None,
        }
        roles = [b"assistant" if message.role == "assistant" else b"user" for message in rest]
        merged = joined_by_role(b'{"role":"%b","content":[%b]}', roles, blocks)
        return RequestBody(
            self.body(fields, {"messages": merged, "tools": tools}), head + history, hint
        )

    def message_items(self, message: Message) -> list[Json]:
        if message.role == "assistant":
            return self._assistant_blocks(message)
        blocks = [
            *map(_document, message.documents),
            *({"type": "image", "source": _source(image.url)} for image in message.images),
            *_text(message.text),
        ]
        if message.role != "tool":
            return blocks or _text(NO_TEXT)
        result = {"type": "tool_result", "tool_use_id": _legal_id(message.tool_call_id)}
        if message.is_error:
            return [{**result, "content": blocks or _text(NO_TEXT), "is_error": True}]
        return [{**result, "content": blocks} if blocks else result]

    def _assistant_blocks(self, message: Message) -> list[Json]:
        """The blocks in the order in which they came, with the message's own text and calls."""
        outline: list[Json] = self.echo_of(message) or []
        lengths = [entry["length"] for entry in outline if entry["type"] == "text"]
        is_as_written = sum(lengths) == len(message.text) and len(message.tool_calls) == sum(
            entry["type"] == "tool_use" for entry in outline
        )
        if not is_as_written:
            return [*_text(message.text), *map(_tool_use, message.tool_calls)]
        blocks, text, calls = [], message.text, iter(message.tool_calls)
        for entry in outline:
            if entry["type"] == "text":
                blocks += _text(text[: entry["length"]])
                text = text[entry["length"] :]
            else:
                blocks.append(_tool_use(next(calls)) if entry["type"] == "tool_use" else entry)
        return blocks

    def _thinking(self, messages: Sequence[Message]) -> Json | None:
        thinking, quirks = self.options.thinking, self.quirks
        if thinking is None or (thinking is False and Quirk.ALWAYS_THINKS in quirks):
            return None
        if thinking is False:
            return {"type": "between_tools" if Quirk.THINKS_BETWEEN_TOOLS in quirks else "disabled"}
        if thinking is True and Quirk.NO_ADAPTIVE_THINKING in quirks:
            thinking = max(_reply_limit(self.options) // 2, _LEAST_BUDGET)
            if thinking >= _reply_limit(self.options):
                raise ModelError(
                    f"{self.options.name} thinks on a budget of at least {_LEAST_BUDGET} tokens. "
                    "Raise max_tokens above that, or leave out thinking."
                )
        elif thinking is True or Quirk.NO_THINKING_BUDGET in quirks:
            return {"type": "adaptive", "display": "summarized"}
        # On a budget, a round of calls that began without thinking must also end without it.
        opening, is_answered = None, False
        for message in reversed(messages):
            if message.role == "assistant" and not is_answered:
                break
            if message.role == "assistant":
                opening, is_answered = message, False
            is_answered |= message.role == "tool"
        if opening and "thinking" not in self._assistant_blocks(opening)[0]["type"]:
            return None
        return {"type": "enabled", "budget_tokens": thinking}

    def _enforceable(self, wanted: str | Json) -> Json | None:
        """The schema for `output_config`, or None if that cannot express the `wanted` format."""
        if not isinstance(wanted, dict) or not self.takes_schema(wanted):
            return None
        from anthropic import transform_schema

        schema = inlined(object_schema(wanted))
        # The SDK would close an open object, and so leave a dict no way to have any items.
        if schema is None or any(map(_is_open, parts_of(schema))):
            return None
        try:
            return transform_schema(portable(schema))
        except (ValueError, TypeError):  # a part with no type
            return None

    def tool_items(self, tool: ToolSpec) -> list[Json]:
        schema = portable(tool.parameters)
        return [{"name": tool.name, "description": tool.description, "input_schema": schema}]


def _is_open(schema: Json) -> bool:
    has_names = bool(schema.get("properties"))
    return (
        schema.get("type") == "object"
        and schema.get("additionalProperties", not has_names) is not False
    )


def _text(text: str) -> list[Json]:
    """A text block, or none for a blank text, which the API refuses."""
    return [{"type": "text", "text": text}] if text.strip() else []


def _source(url: str) -> Json:
    if inline := inline_data(url):
        return {"type": "base64", "media_type": inline[0], "data": inline[1]}
    return {"type": "url", "url": url}


def _document(document: Document) -> Json:
    text = document.text if document.text.strip() else NO_TEXT
    plain = {"type": "text", "media_type": "text/plain", "data": text}
    block = {"type": "document", "source": _source(document.url) if document.url else plain}
    return block | {"title": document.name} if document.name else block


def _tool_use(call: ToolCall) -> Json:
    return {
        "type": "tool_use",
        "id": _legal_id(call.id),
        "name": legal_name(call.name),
        "input": parse_object(call.arguments) or {},
    }


def _legal_id(call_id: str) -> str:
    is_legal = re.fullmatch("[A-Za-z0-9_-]+", call_id)
    return call_id if is_legal else hashlib.sha256(call_id.encode()).hexdigest()[:24]


def _with_distinct_ids(messages: list[Message]) -> list[Message]:
    """Rename any call id that an earlier call has. Other servers repeat ids; this one refuses that."""
    every = [call.id for message in messages for call in message.tool_calls]
    if len(every) == len(set(every)):
        return messages
    latest: dict[str, str] = {}
    for place, message in enumerate(messages):
        if message.tool_calls:
            ids = {c.id: f"{c.id}_{place}" if c.id in latest else c.id for c in message.tool_calls}
            latest |= ids
            if any(old != new for old, new in ids.items()):
                calls = tuple(replace(call, id=ids[call.id]) for call in message.tool_calls)
                messages[place] = replace(message, tool_calls=calls)
        elif (new := latest.get(message.tool_call_id)) and new != message.tool_call_id:
            messages[place] = replace(message, tool_call_id=new)
    return messages


@dataclass
class _Block:
    """A content block as it began, and the pieces of each field that grows."""

    start: Json
    pieces: dict[str, list[str]] = field(default_factory=dict)

    def whole(self, name: str) -> str:
        return "".join(self.pieces.get(name, ()))


class AnthropicReader(ResponseReader):
    """Reads a Messages API response. A whole block is read like one that starts with its content."""

    def __init__(self, producer: str, on_text: OnText | None) -> None:
        super().__init__(producer, on_text)
        self._blocks: dict[str, _Block] = {}
        self._counts: Json = {}
        self._outline: list[Json] = []  # the blocks, with only the places of calls
        self._container = ""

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
                self._note_container(as_dict(event.get("message")))
            case "content_block_start":
                self._start(event.get("index"), as_dict(event.get("content_block")))
            case "content_block_delta" if block := self._blocks.get(str(event.get("index"))):
                self._grow(block, as_dict(event.get("delta")))
            case "message_delta":
                self._count(event)
                if as_dict(event.get("delta")).get("stop_reason") and not self.has_finished:
                    self._stop(event["delta"])
            case "message_stop":
                self.done = True

    def is_keep_alive(self, event: Json) -> bool:
        return event.get("type") == "ping"

    def continued(self, body: Json) -> Json:
        blocks = [b for b in self._outline if b["type"] != "text" or b["text"].strip()]
        so_far = [{"role": "assistant", "content": blocks}] if blocks else []
        container = {"container": self._container} if self._container else {}
        return body | container | {"messages": body["messages"] + so_far}

    def take_over(self, paused: Self) -> None:
        super().take_over(paused)
        self._outline, self._container = [*paused._outline], paused._container

    def echo(self) -> list[Json]:
        """If the reply has thinking, its blocks in order, with only the places of text and calls."""
        self.echo_is_bound = any("thinking" in entry["type"] for entry in self._outline)
        return [
            {"type": "text", "length": len(entry["text"])} if entry["type"] == "text" else entry
            for entry in (self._outline if self.echo_is_bound else ())
        ]

    def _note_container(self, holder: Json) -> None:
        self._container = as_text(as_dict(holder.get("container")).get("id")) or self._container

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
        self.has_finished, self.finish = True, _FINISHES.get(reason, "stop")
        for block in self._blocks.values():
            self._take(block)
        self._note_container(ending)
        self.is_paused = reason == "pause_turn" and not self.calls
        if self.finish == "refusal" and not any(e["type"] == "text" for e in self._outline):
            self.add_text(as_text(as_dict(ending.get("stop_details")).get("explanation")))

    def _take(self, block: _Block) -> None:
        start = block.start
        match start.get("type"):
            case "text":
                self._outline.append({"type": "text", "text": block.whole("text")})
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
            case str(kind) if kind != "tool_use":  # redacted thinking, and the server's own tools
                given = parse_object(block.whole("partial_json"))
                self._outline.append(start if given is None else start | {"input": given})

    def _count(self, holder: Json) -> None:
        """Take in token counts. Later ones replace earlier ones, and may leave some out."""
        counts = self._counts
        counts |= {name: value for name, value in as_dict(holder.get("usage")).items() if value}
        fresh, output, read, written = (
            first_count(counts.get(f"{name}_tokens"))
            for name in ("input", "output", "cache_read_input", "cache_creation_input")
        )
        self.usage = Usage(fresh + read + written, output, 0, read, written)
        by_lifetime = as_dict(counts.get("cache_creation"))
        self.written_for_an_hour = first_count(by_lifetime.get("ephemeral_1h_input_tokens"))


class Anthropic(HostedModel):
    """A Claude model on Anthropic's Messages API. It needs the `anthropic` extra.

    `thinking` is True for as much as the model sees fit, a budget of tokens for older models, or
    False for as little as it allows. `cache` is True for five minutes, "1h" or False.
    """

    _provider = Provider(
        "anthropic", ("ANTHROPIC_API_KEY",), "ANTHROPIC_BASE_URL", "https://api.anthropic.com"
    )
    _writer_type = AnthropicWriter
    _reader_type = AnthropicReader
    tokens_added_for_tools = 700

    def __init__(
        self,
        name: str,
        *,
        thinking: bool | int | None = None,
        cache: bool | Literal["1h"] = True,
        **options: Unpack[HostedOptions],
    ) -> None:
        super().__init__(name, **options)
        for option in ("seed", "temperature"):
            if options.get(option) is not None:
                raise ModelError(f"Anthropic's API has no {option}. Leave it out.")
        if cache not in (True, False, "1h"):
            raise ModelError(f'cache is {cache!r}. Give True, False or "1h".')
        self._options = replace(self._options, thinking=thinking, cache=cache)
        if not isinstance(thinking, bool | None) and not (
            isinstance(thinking, int) and _LEAST_BUDGET <= thinking < _reply_limit(self._options)
        ):
            raise ModelError(
                f"thinking is {thinking!r}. Give True, False, or a budget of at least "
                f"{_LEAST_BUDGET} tokens and below max_tokens."
            )
        # A long reply must stream, or the network may drop its silent connection.
        self._always_streams = _reply_limit(self._options) > _LONGEST_UNSTREAMED

    def _open(self, target: object) -> "Transport":
        sdk = load_sdk("anthropic", "anthropic")
        from agentgraph.models.transport import sdk_transport

        if isinstance(target, Endpoint):  # the path has its own /v1
            target = replace(target, url=target.url.rstrip("/").removesuffix("/v1"))
        return sdk_transport(sdk, target, AnthropicWriter.path, self._timeout)
