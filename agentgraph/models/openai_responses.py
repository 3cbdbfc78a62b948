"""Models behind the Responses API, which OpenAI's newer reasoning models need for tools."""

from agentgraph.models.base import OnText
from agentgraph.models.errors import RequestError, not_a_reply, raise_if_error
from agentgraph.models.json_values import Json, arguments_text, as_dict, as_dicts, as_text, to_text
from agentgraph.models.messages import Message, with_texts_inline
from agentgraph.models.openai import OpenAIModel, OpenAIReader, OpenAIWriter
from agentgraph.models.quirks import Quirk
from agentgraph.models.response import CallDraft

_TEXT_EVENTS = ("response.output_text.delta", "response.refusal.delta")
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class ResponsesWriter(OpenAIWriter):
    """Writes requests for the Responses API, each with the whole history."""

    path = "/responses"
    history_field = "input"

    def typed(self, kind: str, fields: Json) -> Json:
        return {"type": kind, **fields}

    def settings(self, response_format: Json | None, stream: bool) -> Json:
        effort = self.options.reasoning_effort
        encrypted = Quirk.NO_ENCRYPTED_REASONING not in self.quirks
        return {
            "max_output_tokens": self.options.max_tokens,
            "reasoning": {"effort": effort} if effort else None,
            "text": {"format": response_format} if response_format else None,
            "store": False,
            "include": ["reasoning.encrypted_content"] if encrypted else None,
        }

    def message_items(self, message: Message) -> list[Json]:
        if message.role == "assistant":
            outline = self.echo_of(message) or []
            # Text goes first: DeepSeek refuses a message between a call and its result.
            return self._text_items(message, outline) + self._call_items(message, outline)
        message = with_texts_inline(message)
        content: str | list[Json] = message.text
        if message.images or message.documents:
            content = [{"type": "input_text", "text": message.text}] if message.text else []
            content += [
                {"type": "input_image", "image_url": image.url, "detail": "auto"}
                for image in message.images
            ]
            content += [
                {"type": "input_file", "filename": pdf.file_name, "file_data": pdf.url}
                if pdf.url.startswith("data:")
                else {"type": "input_file", "file_url": pdf.url}
                for pdf in message.documents
            ]
        if message.role == "tool":
            call_id = self.call_id(message.tool_call_id)
            return [{"type": "function_call_output", "call_id": call_id, "output": content}]
        return [{"role": message.role, "content": content}]

    def _text_items(self, message: Message, outline: list[Json]) -> list[Json]:
        """The text, split again into the messages that it came in, each with its phase."""
        entries = [entry for entry in outline if "length" in entry] or [{}]
        items: list[Json] = []
        rest = message.text
        # From the end, because the start may have lost a <think> block.
        for entry in reversed(entries):
            start = 0 if entry is entries[0] else max(len(rest) - entry["length"], 0)
            rest, text = rest[:start], rest[start:]
            if not text.strip():
                continue
            item: Json = {"role": "assistant", "content": text}
            if entry.get("phase"):
                item["phase"] = entry["phase"]
            if self._reasoning(entry):
                part = {"type": "output_text", "text": text, "annotations": []}
                item |= {"type": "message", "status": "completed", "content": [part]}
            items[:0] = self._after_reasoning(item, entry)
        return items

    def _call_items(self, message: Message, outline: list[Json]) -> list[Json]:
        items = []
        for call in message.tool_calls:
            item = {"type": "function_call", "call_id": self.call_id(call.id)} | self.function(call)
            items += self._after_reasoning(item, self.take_entry(outline, call))
        return items

    def _after_reasoning(self, item: Json, entry: Json) -> list[Json]:
        """`item` after the reasoning that led to it. OpenAI refuses either without the other."""
        reasoning = self._reasoning(entry)
        return [*reasoning, {**item, "id": entry["id"]} if reasoning and entry["id"] else item]

    def _reasoning(self, entry: Json) -> list[Json]:
        items: list[Json] = entry.get("reasoning", [])
        if Quirk.NO_ENCRYPTED_REASONING in self.quirks:
            return [item for item in items if item.get("content")]
        return items


class ResponsesReader(OpenAIReader):
    """Reads a Responses API response. A stream's deltas give the text, and its last event the rest."""

    def __init__(self, producer: str, on_text: OnText | None) -> None:
        super().__init__(producer, on_text)
        self._streamed: list[str] = []
        self._streamed_items: list[Json] = []
        self._outline: list[Json] = []

    def read_body(self, body: Json) -> None:
        raise_if_error(body)
        status = as_text(body.get("status"))
        if status in ("failed", "cancelled", "queued", "in_progress"):
            raise RequestError("gave no complete reply", f"its status is {status}", retryable=True)
        if not isinstance(body.get("output"), list) and not self.done:
            raise not_a_reply(to_text(body))
        self.has_finished = True
        text = self._read_items(as_dicts(body.get("output")) or self._streamed_items)
        streamed = "".join(self._streamed)
        if text.startswith(streamed):
            self.add_text(text.removeprefix(streamed))
        self.read_usage(as_dict(body.get("usage")))
        if status == "incomplete":
            reason = as_dict(body.get("incomplete_details")).get("reason")
            self.finish = "content_filter" if reason == "content_filter" else "length"

    def read_event(self, event: Json) -> None:
        kind = as_text(event.get("type"))
        if kind in _TEXT_EVENTS:
            self._streamed.append(as_text(event.get("delta")))
            self.add_text(self._streamed[-1])
        elif kind == "response.output_item.done":
            self._streamed_items.append(as_dict(event.get("item")))
        elif kind in _LAST_EVENTS:
            self.done = True
            self.read_body({"status": kind.partition(".")[2], **as_dict(event.get("response"))})

    def is_keep_alive(self, event: Json) -> bool:
        return event.get("type") in (None, "keepalive", "ping", "response.in_progress")

    def echo(self) -> list[Json]:
        """An entry for each message and call, with the reasoning items that led to it."""
        needed = any(entry["reasoning"] or entry.get("phase") for entry in self._outline)
        return self._outline if needed else []

    def _read_items(self, items: list[Json]) -> str:
        """Take in the calls and the reasoning, and give the text."""
        texts: list[str] = []
        reasoning: list[Json] = []
        for item in items:
            entry: Json
            match item.get("type"):
                case "reasoning":
                    self._read_reasoning(item)
                    reasoning.append(
                        {name: v for name, v in item.items() if v is not None and name != "status"}
                    )
                    continue
                case "message":
                    texts.append(self._message_text(item))
                    entry = {"length": len(texts[-1]), "phase": item.get("phase")}
                case "function_call":
                    call_id, name = as_text(item.get("call_id")), as_text(item.get("name"))
                    arguments = arguments_text(item.get("arguments"))
                    self.calls.append(CallDraft(call_id, name, arguments))
                    entry = {"name": name}
                case _:
                    reasoning = []  # The item that it led to is not sent back.
                    continue
            self._outline.append({**entry, "id": item.get("id"), "reasoning": reasoning})
            reasoning = []
        return "".join(texts)

    def _read_reasoning(self, item: Json) -> None:
        for part in as_dicts(item.get("content")) or as_dicts(item.get("summary")):
            if text := as_text(part.get("text")):
                self.reasoning.append(f"\n\n{text}" if self.reasoning else text)

    def _message_text(self, item: Json) -> str:
        texts = [as_text(item.get("content"))]
        for part in as_dicts(item.get("content")):
            if refusal := as_text(part.get("refusal")):
                self.finish = "refusal"
            texts.append(refusal or as_text(part.get("text")))
        return "".join(texts)


class OpenAIResponses(OpenAIModel):
    """A model on any server with OpenAI's Responses API."""

    _writer_type = ResponsesWriter
    _reader_type = ResponsesReader
