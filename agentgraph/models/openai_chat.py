"""Models behind the Chat Completions API: OpenAI's, and the many servers that copy it."""

import re
from dataclasses import replace
from functools import partial
from urllib.parse import urlsplit

from agentgraph.errors import ModelError
from agentgraph.models import ollama
from agentgraph.models.base import Finish, OnText, Reply, Request
from agentgraph.models.errors import broke_off, not_a_reply, raise_if_error
from agentgraph.models.json_values import Json, arguments_text, as_dict, as_dicts, as_text, to_text
from agentgraph.models.messages import Document, Message, with_texts_inline
from agentgraph.models.openai import OpenAIModel, OpenAIReader, OpenAIWriter
from agentgraph.models.quirks import Quirk
from agentgraph.models.request import NO_SIGNATURE, files_of_results
from agentgraph.models.response import CallDraft, ResponseReader

_CUT_SHORT: dict[Finish, re.Pattern[str]] = {
    "context_window": re.compile("model_length|context_window"),
    "length": re.compile("length|max_tokens"),
    "content_filter": re.compile("content_filter|safety|sensitive|recitation"),
    "refusal": re.compile("refusal"),
}
_BROKE_OFF = re.compile("error|abort|insufficient_system_resource|malformed_function_call")
_GROWING_FIELDS = ("text", "summary")
_UNSIGNED = {"google": {"thought_signature": NO_SIGNATURE}}


class ChatWriter(OpenAIWriter):
    """Writes requests for the Chat Completions API."""

    path = "/chat/completions"
    history_field = "messages"

    def typed(self, kind: str, fields: Json) -> Json:
        return {"type": kind, kind: fields}

    def settings(self, response_format: Json | None, stream: bool) -> Json:
        # Servers that lack the newer name ignore it silently, so the older one is tried first.
        newer = Quirk.NEEDS_MAX_COMPLETION_TOKENS in self.quirks
        ask_usage = stream and Quirk.NO_STREAM_OPTIONS not in self.quirks
        return {
            "max_completion_tokens" if newer else "max_tokens": self.options.max_tokens,
            "reasoning_effort": self.options.reasoning_effort,
            "response_format": response_format,
            "stream_options": {"include_usage": True} if ask_usage else None,
        }

    def message_items(self, message: Message) -> list[Json]:
        if message.role == "assistant":
            return [self._assistant_item(message)]
        message = with_texts_inline(message)
        if message.role == "tool":
            call_id = self.call_id(message.tool_call_id)
            below = "image" if message.images else "document" if message.documents else ""
            text = message.text or (below and f"The result is the {below} below.")
            return [{"role": "tool", "tool_call_id": call_id, "content": text}]
        if not (message.images or message.documents):
            return [{"role": message.role, "content": message.text}]
        parts = [{"type": "text", "text": message.text}] if message.text else []
        parts += [self.typed("image_url", {"url": image.url}) for image in message.images]
        return [{"role": message.role, "content": [*parts, *map(self._pdf, message.documents)]}]

    def after_results(self, results: list[Message]) -> list[Message]:
        """Show the results' images and PDFs in a user's message, since a tool's cannot hold them."""
        return files_of_results(results, self.call_id)

    def _pdf(self, document: Document) -> Json:
        if Quirk.NO_PDF in self.quirks:
            raise ModelError(
                f"{self.options.name} cannot read a PDF on this server. "
                "Pass its text as Document(text=...), or use another model.",
                code="unsupported_document",
            )
        if not document.url.startswith("data:"):
            raise ModelError(
                "The Chat Completions API fetches no PDF. "
                "Download it and use Document.from_file(path), or use OpenAIResponses.",
                code="unsupported_document",
            )
        return self.typed("file", {"filename": document.file_name, "file_data": document.url})

    def _assistant_item(self, message: Message) -> Json:
        echo = self.echo_of(message) or {"message": {}, "calls": []}
        text = message.text if message.text.strip() else None
        item = {"role": "assistant", "content": text, **echo["message"]}
        if Quirk.NO_REASONING_FIELD in self.quirks:
            item.pop("reasoning", None)
        if Quirk.NEEDS_REASONING_CONTENT in self.quirks:
            item.setdefault("reasoning_content", "")
        for call in message.tool_calls:
            sent = {"id": self.call_id(call.id), **self.typed("function", self.function(call))}
            if extra := self.take_entry(echo["calls"], call).get("extra"):
                sent["extra_content"] = extra
            elif Quirk.NEEDS_THOUGHT_SIGNATURE in self.quirks and "tool_calls" not in item:
                sent["extra_content"] = _UNSIGNED
            item.setdefault("tool_calls", []).append(sent)
        return item


class ChatReader(OpenAIReader):
    """Reads a Chat Completions response. A whole message is read like a stream's only delta."""

    def __init__(self, producer: str, on_text: OnText | None) -> None:
        super().__init__(producer, on_text)
        self._by_index: dict[int | None, CallDraft] = {}
        self._reasoning_content: list[str] = []
        self._reasoning: list[str] = []
        self._reasoning_details: list[Json] = []
        self._extra_content: Json = {}

    def read_body(self, body: Json) -> None:
        choice = self._first_choice(body)
        message = choice.get("message")
        # A filter may leave nothing of the message.
        if not isinstance(message, dict) and self.finish == "stop":
            raise not_a_reply(to_text(body))
        message = as_dict(message)
        self._read_message(message)
        self._reasoning_details = as_dicts(message.get("reasoning_details"))
        self.calls = [_draft(call) for call in as_dicts(message.get("tool_calls"))]

    def read_event(self, event: Json) -> None:
        choice = self._first_choice(event)
        delta = as_dict(choice.get("delta"))
        self._read_message(delta)
        for detail in as_dicts(delta.get("reasoning_details")):
            self._merge_detail(detail)
        for fragment in as_dicts(delta.get("tool_calls")):
            self._merge_call(fragment)

    def is_keep_alive(self, event: Json) -> bool:
        deltas = (as_dict(choice.get("delta")) for choice in as_dicts(event.get("choices")))
        return not any(value for delta in deltas for name, value in delta.items() if name != "role")

    def is_complete(self) -> bool:
        # Snowflake sends no finish reason, and other servers no [DONE].
        return self.has_finished or (self.done and self.has_content)

    def echo(self) -> Json:
        fields = {
            "reasoning_content": "".join(self._reasoning_content),
            "reasoning_details": self._reasoning_details,
            "extra_content": self._extra_content,
        }
        if not (fields["reasoning_content"] or self._reasoning_details):
            fields["reasoning"] = "".join(self._reasoning)
        self.echo_is_bound = any(map(_is_claudes, self._reasoning_details))
        echo = {
            "message": {name: value for name, value in fields.items() if value},
            "calls": [{"name": call.name, "extra": call.extra} for call in self.calls],
        }
        return echo if echo["message"] or any(call.extra for call in self.calls) else {}

    def _first_choice(self, document: Json) -> Json:
        """Take in the usage and the finish reason, and give the choice that they belong to."""
        if usage := document.get("usage") or as_dict(document.get("x_groq")).get("usage"):
            self.read_usage(as_dict(usage))
        choice = next((c for c in as_dicts(document.get("choices")) if not c.get("index")), {})
        raise_if_error(choice)
        self.fingerprint = self.fingerprint or as_text(document.get("system_fingerprint"))
        if reason := as_text(choice.get("finish_reason")).lower():
            if _BROKE_OFF.search(reason):
                raise broke_off(reason)
            self.has_finished = True
            self.finish = next((f for f, p in _CUT_SHORT.items() if p.search(reason)), self.finish)
        return choice

    def _read_message(self, message: Json) -> None:
        self.add_text(as_text(message.get("content")))
        for part in as_dicts(message.get("content")):
            if part.get("type") == "thinking":
                thinking = part.get("thinking")
                self.reasoning.append(as_text(thinking))
                self.reasoning += [as_text(piece.get("text")) for piece in as_dicts(thinking)]
            else:
                self.add_text(as_text(part.get("text")))
        if refusal := as_text(message.get("refusal")):
            self.finish = "refusal"
            self.add_text(refusal)
        reasoning_content = as_text(message.get("reasoning_content"))
        self._reasoning_content.append(reasoning_content)
        self._reasoning.append(as_text(message.get("reasoning")))
        # Servers repeat the same reasoning under several names.
        details = as_dicts(message.get("reasoning_details"))
        self.reasoning.append(
            reasoning_content
            or as_text(message.get("reasoning"))
            or "".join(as_text(detail.get(name)) for detail in details for name in _GROWING_FIELDS)
        )
        self._extra_content |= as_dict(message.get("extra_content"))

    def _merge_detail(self, fragment: Json) -> None:
        """Join the fragments of a reasoning block, which is closed by its signature or its data."""
        block = self._reasoning_details[-1] if self._reasoning_details else {}
        same_block = all(fragment.get(name) == block.get(name) for name in ("type", "index"))
        if not block or not same_block or block.get("data") or block.get("signature"):
            if not same_block or any(map(fragment.get, (*_GROWING_FIELDS, "data", "signature"))):
                self._reasoning_details.append(fragment)
            return
        for name, value in fragment.items():
            if name in _GROWING_FIELDS:
                block[name] = as_text(block.get(name)) + as_text(value)
            elif value or name not in block:
                block[name] = value

    def _merge_call(self, fragment: Json) -> None:
        """Add a fragment to its call. An index may be missing, or be shared by several calls."""
        piece, index = _draft(fragment), fragment.get("index")
        if piece == CallDraft():
            return
        index = index if isinstance(index, int) else None
        call = self._by_index.get(index)
        if piece.id and not piece.name and (call is None or call.id != piece.id):
            call = next((known for known in self.calls if known.id == piece.id), call)
        if call is None or _starts_another(piece, call):
            piece.name = piece.name or (call.name if call else "")
            self.calls.append(piece)
            self._by_index[index] = self._by_index[None] = piece
            return
        call.id = call.id or piece.id
        call.extra = call.extra or piece.extra
        if piece.name != call.name:
            call.name += piece.name
        if _opens_object(piece) and call.is_complete():
            call.arguments = ""  # The server replaces a placeholder, or repeats itself.
        call.arguments += piece.arguments


def _is_claudes(detail: Json) -> bool:
    return bool(detail.get("signature")) or as_text(detail.get("format")).startswith("anthropic")


def _draft(call: Json) -> CallDraft:
    function = as_dict(call.get("function"))
    return CallDraft(
        as_text(call.get("id")),
        as_text(function.get("name")),
        arguments_text(function.get("arguments")),
        as_dict(call.get("extra_content")) or None,
    )


def _opens_object(piece: CallDraft) -> bool:
    return piece.arguments.lstrip().startswith("{")


def _starts_another(piece: CallDraft, call: CallDraft) -> bool:
    """Whether `piece` begins a new call, though it has the same index as `call`."""
    if piece.name and call.name:
        if piece.id and call.id and piece.id != call.id:
            return True
        if piece.name != call.name:
            return bool(call.arguments)  # Before any arguments, it is the rest of the name.
    if not _opens_object(piece) or not call.is_complete():
        return False
    is_repeat = bool(call.id) and piece.arguments == call.arguments
    is_placeholder = call.arguments == "{}" and not piece.name
    return not is_repeat and not is_placeholder


class OpenAIChat(OpenAIModel):
    """A model on any server with OpenAI's Chat Completions API."""

    _writer_type = ChatWriter
    _reader_type = ChatReader
    is_ollama = False
    """Set where that is known. Ollama is also known by its port, and by its replies."""

    def _is_ollama(self) -> bool:
        return self.is_ollama or urlsplit(self._transport.address).port == ollama.PORT

    async def _check(self, request: Request, reply: Reply, reader: ResponseReader) -> None:
        if self._is_ollama() or reader.fingerprint == ollama.FINGERPRINT:
            loaded = partial(self._transport.get, "/api/ps")
            counted = reply.usage.input_tokens
            await ollama.check_nothing_was_dropped(self.name, request, counted, loaded, self._count)

    async def _count(self, request: Request) -> int:
        """Ask for a reply of one token, to learn how many input tokens `request` has."""
        options = replace(self._options, max_tokens=1)
        writer = ChatWriter(options, self._writer.producer, self._writer.quirks)
        reply = await self._attempts(writer, request, None).run(self._retry)
        return reply.usage.input_tokens
