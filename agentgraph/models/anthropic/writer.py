"""Writing requests for the Messages API."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace

from agentgraph.models.base import Request, ToolSpec
from agentgraph.models.documents import Document
from agentgraph.models.hosted.arranging import (
    NO_TEXT,
    apart_from_system,
    format_in_words,
    with_instruction,
)
from agentgraph.models.hosted.quirks import Quirk
from agentgraph.models.hosted.schemas import inlined, object_schema, parts_of, portable
from agentgraph.models.hosted.wire import Json, inline_data, parse_object, to_text
from agentgraph.models.hosted.writer import (
    RequestOptions,
    RequestWriter,
    Written,
    legal_name,
    turns,
)
from agentgraph.models.messages import Message, ToolCall

LEAST_BUDGET = 1024
_USUAL_LIMIT = 16_000
_CHOICES = {"auto": {"type": "auto"}, "none": {"type": "none"}, "required": {"type": "any"}}


def reply_limit(options: RequestOptions) -> int:
    """The API's required `max_tokens`, of which thinking takes its share."""
    return options.max_tokens or _USUAL_LIMIT + (
        options.thinking if type(options.thinking) is int else 0
    )


class AnthropicWriter(RequestWriter):
    """Keeps each request the start of the next, which both the cache and thinking depend on."""

    path = "/v1/messages"

    def write(self, request: Request, stream: bool) -> Written:
        options, messages = self.options, request.messages
        schema = self._enforceable(request.response_format)
        if schema is None and request.response_format != "text":
            messages = with_instruction(messages, format_in_words(request.response_format))
        system, rest, last_hint = apart_from_system(messages)
        offered, choice, hint = self.choice(request)
        hint = hint or last_hint
        rest = _with_distinct_ids(self.arranged(rest, hint))
        # All tools go, whatever the choice, so that the conversation begins as it did before.
        tools = self.encoded(request.tools or offered, self._tool_items)
        head = [*tools, to_text(system).encode()]
        history = self.history(rest, head)

        mark: Json | None = {"type": "ephemeral"} if options.cache else None
        if mark and options.cache == "1h":
            mark["ttl"] = "1h"
        # With a mark of their own, the tools and the system prompt outlast a trimmed history.
        prompt = {"type": "text", "text": system} | ({"cache_control": mark} if mark else {})
        output = {
            "effort": options.reasoning_effort,
            "format": schema and {"type": "json_schema", "schema": schema},
        }
        fields = {
            "model": options.name,
            "max_tokens": reply_limit(options),
            "stream": stream or None,
            "system": [prompt] if system else None,
            "cache_control": None if Quirk.NO_AUTOMATIC_CACHE in self.quirks else mark,
            "thinking": self._thinking(rest),
            "tool_choice": choice and _CHOICES.get(choice, {"type": "tool", "name": choice}),
            "output_config": {name: value for name, value in output.items() if value} or None,
        }
        roles = [b"assistant" if message.role == "assistant" else b"user" for message in rest]
        merged = turns(b'{"role":"%b","content":[%b]}', roles, history)
        return Written(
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
        thinking = self.options.thinking
        if thinking is None or thinking is False:
            return None if thinking is None else {"type": "disabled"}
        if thinking is True:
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
        """The schema for `output_config`, unless that could not express what is `wanted`."""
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

    def _tool_items(self, tool: ToolSpec) -> list[Json]:
        schema = portable(tool.parameters)
        return [{"name": tool.name, "description": tool.description, "input_schema": schema}]


def _is_open(schema: Json) -> bool:
    has_names = bool(schema.get("properties"))
    return (
        schema.get("type") == "object"
        and schema.get("additionalProperties", not has_names) is not False
    )


def _text(text: str) -> list[Json]:
    """The API refuses a blank block."""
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
    """Other servers use an id again in a later turn, which this one refuses."""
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
