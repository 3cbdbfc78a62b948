"""Models behind the Responses API, which OpenAI's newer reasoning models need for tools."""

from agentgraph.models.hosted.quirks import Quirk
from agentgraph.models.hosted.wire import Json
from agentgraph.models.messages import Message, with_texts_inline
from agentgraph.models.openai.model import OpenAIModel
from agentgraph.models.openai.responses_reader import ResponsesReader
from agentgraph.models.openai.writer import OpenAIWriter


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
        """OpenAI ties reasoning to the next item by id, and refuses either without the other."""
        reasoning = self._reasoning(entry)
        return [*reasoning, {**item, "id": entry["id"]} if reasoning and entry["id"] else item]

    def _reasoning(self, entry: Json) -> list[Json]:
        items: list[Json] = entry.get("reasoning", [])
        if Quirk.NO_ENCRYPTED_REASONING in self.quirks:
            return [item for item in items if item.get("content")]
        return items


class OpenAIResponses(OpenAIModel):
    """A model on any server with OpenAI's Responses API."""

    _writer_type = ResponsesWriter
    _reader_type = ResponsesReader
