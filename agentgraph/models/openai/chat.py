"""Models behind the Chat Completions API: OpenAI's, and the many servers that copy it."""

from dataclasses import replace
from functools import partial
from urllib.parse import urlsplit

from agentgraph.errors import ModelError
from agentgraph.models.base import Reply, Request
from agentgraph.models.documents import Document
from agentgraph.models.hosted.arranging import UNSIGNED, files_of_results
from agentgraph.models.hosted.quirks import Quirk
from agentgraph.models.hosted.reader import Reader
from agentgraph.models.hosted.wire import Json
from agentgraph.models.messages import Message, with_texts_inline
from agentgraph.models.openai import ollama
from agentgraph.models.openai.chat_reader import ChatReader
from agentgraph.models.openai.model import OpenAIModel
from agentgraph.models.openai.writer import OpenAIWriter

_UNSIGNED = {"google": {"thought_signature": UNSIGNED}}
_READ_NO_PDF = ("api.groq.com", "api.deepseek.com")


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
        """A tool message cannot hold images or PDFs, so a user message shows them."""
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


class OpenAIChat(OpenAIModel):
    """A model on any server with OpenAI's Chat Completions API."""

    _writer_type = ChatWriter
    _reader_type = ChatReader
    is_ollama = False
    """Set where that is known. Ollama is also known by its port, and by its replies."""

    def _known_quirks(self, address: str) -> set[Quirk]:
        self.is_ollama |= urlsplit(address).port == ollama.PORT
        reads_no_pdf = self.is_ollama or self.host in _READ_NO_PDF
        return super()._known_quirks(address) | ({Quirk.NO_PDF} if reads_no_pdf else set())

    async def _check(self, request: Request, reply: Reply, reader: Reader) -> None:
        if self.is_ollama or reader.fingerprint == ollama.FINGERPRINT:
            connection, _ = self._link or self._connect()
            loaded = partial(connection.look_up, "/api/ps")
            counted = reply.usage.input_tokens
            await ollama.check_nothing_was_dropped(self.name, request, counted, loaded, self._count)

    async def _count(self, request: Request) -> int:
        """The input tokens of `request`, for a reply of one token."""
        _, usual = self._link or self._connect()
        writer = ChatWriter(replace(self._options, max_tokens=1), usual.producer, usual.quirks)
        reply = await self._exchange(writer, request, None).run(self._retry)
        return reply.usage.input_tokens
