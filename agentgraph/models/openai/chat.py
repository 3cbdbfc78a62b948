"""Models behind the Chat Completions API: OpenAI's, and the many servers that copy it."""

from agentgraph.models.messages import Message
from agentgraph.models.openai.chat_reader import ChatReader
from agentgraph.models.openai.hosted import HostedModel
from agentgraph.models.openai.quirks import Quirk
from agentgraph.models.openai.wire import Json
from agentgraph.models.openai.writer import RequestWriter

# Google's documented stand-in for the signature of a call that Gemini did not make.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class ChatWriter(RequestWriter):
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
        if message.role == "tool":
            call_id = self.call_id(message.tool_call_id)
            text = message.text or ("The result is the image below." if message.images else "")
            return [{"role": "tool", "tool_call_id": call_id, "content": text}]
        if not message.images:
            return [{"role": message.role, "content": message.text}]
        parts = [{"type": "text", "text": message.text}] if message.text else []
        images = [self.typed("image_url", {"url": image.url}) for image in message.images]
        return [{"role": message.role, "content": [*parts, *images]}]

    def after_results(self, results: list[Message]) -> list[Message]:
        """A tool message cannot hold images, so a user message shows them."""
        return [
            Message(
                role="user",
                text=f"From the result of call {self.call_id(result.tool_call_id)}:",
                images=result.images,
            )
            for result in results
            if result.images
        ]

    def _assistant_item(self, message: Message) -> Json:
        echo = self.echo_of(message) or {"message": {}, "calls": []}
        text = message.text if message.text.strip() else None
        item = {"role": "assistant", "content": text, **echo["message"]}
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


class OpenAIChat(HostedModel):
    """A model on any server with OpenAI's Chat Completions API."""

    _writer_type = ChatWriter
    _reader_type = ChatReader
