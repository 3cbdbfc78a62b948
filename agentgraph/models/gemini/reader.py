"""Reading a reply of the generateContent API."""

import re

from agentgraph.journal.usage import Usage
from agentgraph.models.base import OnText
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

_FILTERED = re.compile("SAFETY|RECITATION|BLOCKLIST|PROHIBITED|SPII|LANGUAGE|ARMOR|ESCALATION|PUP_")


class GeminiReader(Reader):
    """A whole reply is read like a stream's only event."""

    has_think_tags = False

    def __init__(self, producer: str, on_text: OnText | None) -> None:
        super().__init__(producer, on_text)
        self._has_ended = False
        self._text_signature = ""
        self._signatures: list[str] = []

    def read_body(self, body: Json) -> None:
        self.read_event(body)
        if not (self._has_ended or _parts(body)):
            raise not_a_reply(to_text(body))

    def read_event(self, event: Json) -> None:
        for part in _parts(event):
            self._read_part(part)
        if counts := as_dict(event.get("usageMetadata")):
            self._count(counts)
        if as_dict(event.get("promptFeedback")).get("blockReason"):
            self._has_ended, self.finish = True, "content_filter"
        candidate = _candidate(event)
        reason = as_text(candidate.get("finishReason"))
        if reason in ("", "FINISH_REASON_UNSPECIFIED"):
            return
        self._has_ended = True
        if reason in ("MAX_TOKENS", "CONTINUATION"):
            self.finish = "length"
        elif _FILTERED.search(reason):
            self.finish = "content_filter"
        elif reason != "STOP":  # mostly a call that the model could not write
            raise broke_off(f"{reason} {as_text(candidate.get('finishMessage'))}")

    def is_keep_alive(self, event: Json) -> bool:
        return not any(any(part.values()) for part in _parts(event))

    def check_stream(self) -> None:
        if not self._has_ended:
            raise ended_early()

    def echo(self) -> Json:
        """The signatures of the text and of each call."""
        if not (self._text_signature or any(self._signatures)):
            return {}
        pairs = zip(self.calls, self._signatures, strict=True)
        calls = [{"name": call.name, "signature": signature} for call, signature in pairs]
        return {"text": self._text_signature, "calls": calls}

    def _read_part(self, part: Json) -> None:
        signature = as_text(part.get("thoughtSignature"))
        if call := as_dict(part.get("functionCall")):
            arguments = arguments_text(call.get("args"))
            self.calls.append(
                CallDraft(as_text(call.get("id")), as_text(call.get("name")), arguments)
            )
            self._signatures.append(signature)
            return
        self._text_signature = signature or self._text_signature
        if part.get("thought"):
            self.reasoning.append(as_text(part.get("text")))
        else:
            self.add_text(as_text(part.get("text")))

    def _count(self, counts: Json) -> None:
        prompt, of_tools, answer, thoughts, total, cached = (
            first_count(counts.get(f"{name}TokenCount"))
            for name in (
                "prompt",
                "toolUsePrompt",
                "candidates",
                "thoughts",
                "total",
                "cachedContent",
            )
        )
        if (usage := Usage(prompt + of_tools, answer + thoughts, total, cached)).total_tokens:
            self.usage = usage


def _candidate(event: Json) -> Json:
    return next((c for c in as_dicts(event.get("candidates")) if not c.get("index")), {})


def _parts(event: Json) -> list[Json]:
    return as_dicts(as_dict(_candidate(event).get("content")).get("parts"))
