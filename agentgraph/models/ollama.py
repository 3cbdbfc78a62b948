"""Ollama: finding its server, and noticing when it silently drops the start of a conversation."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import replace

from agentgraph.errors import ModelError
from agentgraph.models.base import Request
from agentgraph.models.errors import TOO_LONG
from agentgraph.models.json_values import Json, as_dicts, first_count, to_text
from agentgraph.models.messages import Message
from agentgraph.models.settings import check_url, from_environment

PORT = 11434
FINGERPRINT = "fp_ollama"
_USUAL_CONTEXT = 4096
_SMALLEST_CONTEXT = 2048
_TOKENS_PER_IMAGE = 2000
_TOKENS_PER_MESSAGE = 12
_PADDING = "Note: 0 1 2 3. "
_LETTERS = bytes(range(ord("a"), ord("z") + 1)) + b" "


def base_url() -> str:
    """`OLLAMA_HOST` as a base URL. As in Ollama, its scheme, host and port are each optional."""
    scheme, _, rest = from_environment("OLLAMA_HOST").rpartition("://")
    host, slash, path = rest.partition("/")
    if not scheme and not re.search(r":\d+$", host):
        host += f":{PORT}"
    # The server reads the same variable, where 0.0.0.0 means every interface.
    host = re.sub(r"^(0\.0\.0\.0)?(?=:\d+$)", "127.0.0.1", host)
    url = f"{scheme or 'http'}://{host}{slash}{path}".rstrip("/").removesuffix("/v1") + "/v1"
    check_url(url, "OLLAMA_HOST")
    return url


async def check_nothing_was_dropped(
    name: str,
    request: Request,
    counted: int,
    loaded_models: Callable[[], Awaitable[Json]],
    count: Callable[[Request], Awaitable[int]],
) -> None:
    """Raise if the `counted` input tokens were not those of the whole `request`.

    Near the end of the context, it is counted again with a longer first message. If that changes
    nothing, the model never saw that message.
    """
    sizes = list(map(_most_tokens, request.messages))
    tools = sum(
        _most_in(tool.description + to_text(tool.parameters)) + 30 for tool in request.tools
    )
    if not counted or (most := sum(sizes) + tools) <= _SMALLEST_CONTEXT:
        return
    context = _context_of(name, await loaded_models())
    # It keeps all that fits, so a message was dropped only if there was no room for it.
    if most <= context or counted + max(sizes) <= context:
        return
    messages = list(request.messages)
    first = next((i for i, message in enumerate(messages) if message.role == "user"), 0)
    messages[first] = replace(messages[first], text=_PADDING + messages[first].text)
    if await count(replace(request, messages=messages)) == counted:
        raise ModelError(
            f"Ollama read only {counted} tokens of the conversation and dropped its start, because "
            f"it does not fit the context of {name}. Start Ollama with a larger "
            "OLLAMA_CONTEXT_LENGTH, or give the agent Limits(context_tokens=...).",
            code=TOO_LONG,
        )


def _context_of(name: str, loaded: Json) -> int:
    names = (name.lower(), f"{name.lower()}:latest")
    own = (m for m in as_dicts(loaded.get("models")) if str(m.get("name")).lower() in names)
    return first_count(*(model.get("context_length") for model in own), _USUAL_CONTEXT)


def _most_tokens(message: Message) -> int:
    texts = [
        message.text,
        message.reasoning,
        *(call.name + call.arguments for call in message.tool_calls),
        *(document.text for document in message.documents),
    ]
    return _most_in("".join(texts)) + _TOKENS_PER_MESSAGE + _TOKENS_PER_IMAGE * len(message.images)


def _most_in(text: str) -> int:
    """A generous count: a token for three small letters or spaces, and one for each other byte."""
    data = text.encode()
    others = len(data.translate(None, _LETTERS))
    return others + (len(data) - others) // 3
