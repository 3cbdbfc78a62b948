"""Gemini, on the generateContent API."""

import mimetypes
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import TYPE_CHECKING, Self, Unpack
from urllib.parse import urlsplit

from agentgraph.errors import ModelError
from agentgraph.journal.usage import Usage
from agentgraph.models.base import OnText, Request, ToolSpec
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
from agentgraph.models.messages import PDF, Message, with_texts_inline
from agentgraph.models.quirks import Quirk
from agentgraph.models.request import (
    NO_SIGNATURE,
    NO_TEXT,
    RequestBody,
    RequestWriter,
    files_of_results,
    format_in_words,
    inline_data,
    joined_by_role,
    legal_name,
    split_system_prompt,
    with_instruction,
)
from agentgraph.models.response import CallDraft, ResponseReader
from agentgraph.models.schemas import in_words, portable, with_parts
from agentgraph.models.settings import Endpoint, Provider

if TYPE_CHECKING:
    from agentgraph.models.transport import Transport

_MODES = {"auto": "AUTO", "none": "NONE", "required": "ANY"}
_LEAST_BUDGET = 128
_RESULT = b'{"functionResponse":{'
_FORMAT_KEYWORDS = frozenset(
    {"$id", "$defs", "$ref", "$anchor", "type", "format", "title", "description", "enum", "anyOf"}
    | {"items", "prefixItems", "minItems", "maxItems", "minimum", "maximum", "oneOf"}
    | {"properties", "additionalProperties", "required", "propertyOrdering"}
)
_FILTERED = re.compile("SAFETY|RECITATION|BLOCKLIST|PROHIBITED|SPII|LANGUAGE|ARMOR|ESCALATION|PUP_")
GOOGLE = Provider(
    "gemini",
    ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    "GOOGLE_GEMINI_BASE_URL",
    "https://generativelanguage.googleapis.com",
)


class GeminiWriter(RequestWriter):
    """Writes requests for generateContent. The model's name, and whether it streams, go in the URL."""

    path = "/models"

    def write(self, request: Request, stream: bool) -> RequestBody:
        options, messages, wanted = self.options, request.messages, request.response_format
        offered, choice, hint = self.choice(request)
        if choice not in (None, "auto", "none"):  # a call has no format, and the pair is refused
            wanted = "text"
        schema = wanted if isinstance(wanted, dict) and self.takes_schema(wanted) else None
        if isinstance(wanted, dict) and schema is None:
            messages = with_instruction(messages, format_in_words(wanted))
        system, rest, last_hint = split_system_prompt(messages)
        rest = self.arranged(rest, hint or last_hint)
        config = {
            "temperature": options.temperature,
            "maxOutputTokens": options.max_tokens,
            "seed": options.seed,
            "thinkingConfig": self._thinking() or None,
            "responseMimeType": None if wanted == "text" else "application/json",
            "responseJsonSchema": None if schema is None else _as_format(portable(schema)),
        }
        named = {"mode": "ANY", "allowedFunctionNames": [choice]}
        calling = {"mode": _MODES[choice]} if choice in _MODES else named
        fields = {
            "systemInstruction": {"parts": [{"text": system}]} if system else None,
            "generationConfig": {name: v for name, v in config.items() if v is not None},
            "toolConfig": choice and {"functionCallingConfig": calling},
        }
        functions = b",".join(self.encoded(offered, self.tool_items))
        tools = [b'{"functionDeclarations":[%b]}' % functions] if functions else []
        return RequestBody(
            self.body(fields, {"contents": self._contents(rest), "tools": tools}), [], ""
        )

    def message_items(self, message: Message) -> list[Json]:
        if message.role == "assistant":
            return self._model_parts(message)
        message = with_texts_inline(message)
        if message.role == "tool":
            response = {"error" if message.is_error else "output": message.text}
            return [{"functionResponse": {"id": message.tool_call_id, "response": response}}]
        files = [
            *(_file(document.url, PDF) for document in message.documents),
            *(_file(image.url, _image_type(image.url)) for image in message.images),
        ]
        if message.text.strip():
            return [*files, {"text": message.text}]
        return files or [{"text": NO_TEXT}]

    def after_results(self, results: list[Message]) -> list[Message]:
        """Show the results' files in a user's message, since not every model takes them in a result."""
        return files_of_results(results, str)

    def _contents(self, messages: Sequence[Message]) -> list[bytes]:
        """The history as JSON. The results of a round form one message of their own, in call order."""
        kinds: list[bytes] = []
        parts: list[bytes] = []
        open_calls: dict[str, tuple[int, str]] = {}
        for message, part in zip(messages, self.encoded(messages, self.message_items), strict=True):
            if message.role == "tool" and message.tool_call_id in open_calls:
                place, name = open_calls.pop(message.tool_call_id)
                parts[place] = b'%b"name":"%b",%b' % (_RESULT, name.encode(), part[len(_RESULT) :])
                continue
            kinds.append(b'"model"' if message.role == "assistant" else b'"user"')
            parts.append(part)
            for call in message.tool_calls:
                open_calls[call.id] = len(parts), legal_name(call.name)
                kinds.append(b'"user" ')  # not equal to the kind of a user's own turn
                parts.append(b"")
        kinds, parts = list(compress(kinds, parts)), list(filter(None, parts))
        return joined_by_role(b'{"role":%b,"parts":[%b]}', kinds, parts)

    def _model_parts(self, message: Message) -> list[Json]:
        echo = self.echo_of(message) if Quirk.STALE_THINKING not in self.quirks else None
        echo = echo or {"text": None, "calls": []}
        parts = [_signed({"text": message.text}, echo["text"])] if message.text.strip() else []
        for place, call in enumerate(message.tool_calls):
            arguments = parse_object(call.arguments) or {}
            function = {"id": call.id, "name": legal_name(call.name), "args": arguments}
            signature = self.take_entry(echo["calls"], call).get("signature")
            # Of parallel calls only the first is signed, and that one must be.
            parts.append(
                _signed({"functionCall": function}, signature or (place == 0 and NO_SIGNATURE))
            )
        return parts

    def _thinking(self) -> Json:
        thinking, effort = self.options.thinking, self.options.reasoning_effort
        if thinking is False and Quirk.ALWAYS_THINKS in self.quirks:
            has_levels = Quirk.NO_THINKING_LEVEL not in self.quirks
            return {"thinkingLevel": "LOW"} if has_levels else {"thinkingBudget": _LEAST_BUDGET}
        config: Json = {"includeThoughts": True} if thinking else {}
        if thinking is not None and thinking is not True:
            config["thinkingBudget"] = int(thinking)
        return config | {"thinkingLevel": effort.upper()} if effort else config

    def tool_items(self, tool: ToolSpec) -> list[Json]:
        schema = portable(tool.parameters)
        return [
            {"name": tool.name, "description": tool.description, "parametersJsonSchema": schema}
        ]


def _signed(part: Json, signature: object) -> Json:
    return part | {"thoughtSignature": signature} if signature else part


def _file(url: str, media_type: str) -> Json:
    if inline := inline_data(url):
        return {"inlineData": {"mimeType": inline[0], "data": inline[1]}}
    return {"fileData": {"mimeType": media_type, "fileUri": url}}


def _image_type(url: str) -> str:
    return mimetypes.guess_type(urlsplit(url[:2048]).path)[0] or "image/jpeg"


def _as_format(schema: Json) -> Json:
    """`schema` with only the keywords that `responseJsonSchema` has."""
    schema = with_parts(schema, _as_format)
    if "$ref" in schema:
        return {keyword: value for keyword, value in schema.items() if keyword.startswith("$")}
    unknown = schema.keys() - _FORMAT_KEYWORDS
    if any(type(value) not in (str, int, float) for value in schema.get("enum", ())):
        unknown.add("enum")
    return in_words(schema, unknown)


class GeminiReader(ResponseReader):
    """Reads a generateContent response. A whole reply is read like a stream's only event."""

    def __init__(self, producer: str, on_text: OnText | None) -> None:
        super().__init__(producer, on_text)
        self._text_signature = ""
        self._signatures: list[str] = []
        self._token = ""

    def read_body(self, body: Json) -> None:
        self.read_event(body)
        if not (self.has_finished or _parts(body)):
            raise not_a_reply(to_text(body))

    def read_event(self, event: Json) -> None:
        for part in _parts(event):
            self._read_part(part)
        if counts := as_dict(event.get("usageMetadata")):
            self._count(counts)
        if as_dict(event.get("promptFeedback")).get("blockReason"):
            self.has_finished, self.finish = True, "content_filter"
        candidate = _candidate(event)
        reason = as_text(candidate.get("finishReason"))
        self._token = as_text(candidate.get("continuationToken")) or self._token
        if reason in ("", "FINISH_REASON_UNSPECIFIED"):
            return
        self.has_finished = True
        if reason in ("MAX_TOKENS", "CONTINUATION"):
            self.finish, self.is_paused = "length", reason == "CONTINUATION" and bool(self._token)
        elif _FILTERED.search(reason):
            self.finish = "content_filter"
        elif reason != "STOP":  # mostly a call that the model could not write
            raise broke_off(f"{reason} {as_text(candidate.get('finishMessage'))}")

    def is_keep_alive(self, event: Json) -> bool:
        return not any(any(part.values()) for part in _parts(event))

    def continued(self, body: Json) -> Json:
        return body | {"continuationToken": self._token}

    def take_over(self, paused: Self) -> None:
        super().take_over(paused)
        self._text_signature, self._signatures = paused._text_signature, [*paused._signatures]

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
        names = ("prompt", "toolUsePrompt", "candidates", "thoughts", "total", "cachedContent")
        prompt, of_tools, answer, thoughts, total, cached = (
            first_count(counts.get(f"{name}TokenCount")) for name in names
        )
        if (usage := Usage(prompt + of_tools, answer + thoughts, total, cached)).total_tokens:
            self.usage = usage


def _candidate(event: Json) -> Json:
    return next((c for c in as_dicts(event.get("candidates")) if not c.get("index")), {})


def _parts(event: Json) -> list[Json]:
    return as_dicts(as_dict(_candidate(event).get("content")).get("parts"))


class Gemini(HostedModel):
    """A model on Google's generateContent API. It needs the `gemini` extra.

    `thinking` is True to get summaries of the model's thoughts, a budget of tokens for Gemini 2.5,
    or False for as little as the model allows. From Gemini 3 on, `reasoning_effort` says how much.
    """

    _provider = GOOGLE
    _writer_type = GeminiWriter
    _reader_type = GeminiReader

    def __init__(
        self, name: str, *, thinking: bool | int | None = None, **options: Unpack[HostedOptions]
    ) -> None:
        super().__init__(name, **options)
        if not re.fullmatch(r"[\w@:/-]+(\.[\w@:/-]+)*", name):  # it becomes part of a URL
            raise ModelError(f"{name!r} is not the name of a model. Write it as gemini-2.5-flash.")
        if not (thinking is None or (isinstance(thinking, int) and thinking >= 0)):
            raise ModelError(f"thinking is {thinking!r}. Give True, False or a budget of tokens.")
        if options.get("reasoning_effort") and not (thinking is None or thinking is True):
            raise ModelError("Gemini takes a thinking budget or a reasoning_effort. Give only one.")
        self._options = replace(self._options, thinking=thinking)

    def _url_of_client(self) -> str:
        is_vertex = getattr(self._client, "vertexai", False)
        return "https://aiplatform.googleapis.com" if is_vertex else GOOGLE.url

    def _open(self, target: object) -> "Transport":
        load_sdk("google.genai", "gemini")
        from agentgraph.models.transport import GeminiClientTransport, gemini_transport

        if isinstance(target, Endpoint):
            return gemini_transport(target, self.name, self._timeout)
        return GeminiClientTransport(target, self._url_of_client(), self.name, self._timeout)
