"""Reading a reply of the Responses API."""

from agentgraph.models.base import OnText
from agentgraph.models.hosted.failures import RequestError, ended_early, not_a_reply, raise_if_error
from agentgraph.models.hosted.reader import CallDraft, Reader
from agentgraph.models.hosted.wire import Json, arguments_text, as_dict, as_dicts, as_text, to_text

_TEXT_EVENTS = ("response.output_text.delta", "response.refusal.delta")
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class ResponsesReader(Reader):
    """A stream's deltas give its text early; everything else comes from its last event."""

    def __init__(self, producer: str, on_text: OnText | None) -> None:
        super().__init__(producer, on_text)
        self._streamed: list[str] = []
        self._streamed_items: list[Json] = []
        self._has_response = False
        self._outline: list[Json] = []

    def read_body(self, body: Json) -> None:
        raise_if_error(body)
        status = as_text(body.get("status"))
        if status in ("failed", "cancelled", "queued", "in_progress"):
            raise RequestError("gave no complete reply", f"its status is {status}", retryable=True)
        if not isinstance(body.get("output"), list) and not self.done:
            raise not_a_reply(to_text(body))
        self._has_response = True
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

    def check_stream(self) -> None:
        if not self._has_response:
            raise ended_early()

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
