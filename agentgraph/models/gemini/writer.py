"""Writing requests for the generateContent API."""

import mimetypes
from collections.abc import Sequence
from itertools import compress
from urllib.parse import urlsplit

from agentgraph.models.base import Request, ToolSpec
from agentgraph.models.documents import PDF
from agentgraph.models.hosted.arranging import (
    NO_TEXT,
    UNSIGNED,
    apart_from_system,
    files_of_results,
    format_in_words,
    with_instruction,
)
from agentgraph.models.hosted.quirks import Quirk
from agentgraph.models.hosted.schemas import in_words, portable, with_parts
from agentgraph.models.hosted.wire import Json, inline_data, parse_object
from agentgraph.models.hosted.writer import RequestWriter, Written, legal_name, turns
from agentgraph.models.messages import Message, with_texts_inline

_MODES = {"auto": "AUTO", "none": "NONE", "required": "ANY"}
_RESULT = b'{"functionResponse":{'
_FORMAT_KEYWORDS = frozenset(
    {"$id", "$defs", "$ref", "$anchor", "type", "format", "title", "description", "enum", "anyOf"}
    | {"items", "prefixItems", "minItems", "maxItems", "minimum", "maximum", "oneOf"}
    | {"properties", "additionalProperties", "required", "propertyOrdering"}
)


class GeminiWriter(RequestWriter):
    """Writes the body. The model's name, and whether it streams, are in the URL."""

    path = "/models"

    def write(self, request: Request, stream: bool) -> Written:
        options, messages, wanted = self.options, request.messages, request.response_format
        schema = wanted if isinstance(wanted, dict) and self.takes_schema(wanted) else None
        if isinstance(wanted, dict) and schema is None:
            messages = with_instruction(messages, format_in_words(wanted))
        offered, choice, hint = self.choice(request)
        system, rest, last_hint = apart_from_system(messages)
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
        functions = b",".join(self.encoded(offered, self._tool_items))
        tools = [b'{"functionDeclarations":[%b]}' % functions] if functions else []
        return Written(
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
        has_text = bool(message.text.strip())
        return (
            files
            if files and not has_text
            else [*files, {"text": message.text if has_text else NO_TEXT}]
        )

    def after_results(self, results: list[Message]) -> list[Message]:
        """Not every model takes files inside a result, so a user's turn shows them."""
        return files_of_results(results, str)

    def _contents(self, messages: Sequence[Message]) -> list[bytes]:
        """The results of parallel calls go back as one turn that has nothing else, in their order."""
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
        return turns(b'{"role":%b,"parts":[%b]}', kinds, parts)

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
                _signed({"functionCall": function}, signature or (place == 0 and UNSIGNED))
            )
        return parts

    def _thinking(self) -> Json:
        thinking, effort = self.options.thinking, self.options.reasoning_effort
        config: Json = {"includeThoughts": True} if thinking else {}
        if thinking is not None and thinking is not True:
            config["thinkingBudget"] = int(thinking)
        return config | {"thinkingLevel": effort.upper()} if effort else config

    def _tool_items(self, tool: ToolSpec) -> list[Json]:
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
