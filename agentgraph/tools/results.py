"""What a tool's call gives back, as the journal keeps it and the model reads it."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_json

from agentgraph.models.messages import Document, Image
from agentgraph.state.patch import Patch
from agentgraph.support.secrets import redact
from agentgraph.support.text import encodable
from agentgraph.tools.values import ResultReader, Unreadable

MAX_RESULT_BYTES = 48 * 2**20
_SHOWN_OF_TOO_LONG = 10_000
_ATTACHED = (Image, Document)
Files = dict[str, Any]
"""The `images` and `documents` of a `ToolResult`, if there are any."""


class ToolResult(BaseModel):
    """A result with more than text: files, or changes to the workspace's data and live objects."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    text: str = ""
    images: tuple[Image, ...] = ()
    documents: tuple[Document, ...] = Field(default=(), exclude_if=lambda documents: not documents)
    workspace: Patch = []
    live: dict[str, str] | None = None


def reader() -> ResultReader:
    """What turns a return value into the data that `render` takes."""
    return ResultReader(MAX_RESULT_BYTES, _ATTACHED)


def render(
    data: Any, is_cut: bool = False, redact: Callable[[str], str] = redact
) -> tuple[str, Files]:
    """A result as text, with its files set apart. One that is too large becomes a note."""
    files: list[Image | Document] = []

    def attach(file: Image | Document) -> str:
        files.append(file)
        return f"[{type(file).__name__.lower()} {sum(type(f) is type(file) for f in files)}]"

    parts = data if isinstance(data, list) else [data]
    if any(isinstance(part, _ATTACHED) for part in parts):
        files += [part for part in parts if isinstance(part, _ATTACHED)]
        parts = [part for part in parts if not isinstance(part, _ATTACHED)]
    else:
        parts = [data]
    text = encodable(redact("\n".join(_text(part, attach) for part in parts)))
    if is_cut or is_too_large([text, files]):
        return (
            f"The call ran, but its result is over the limit of {MAX_RESULT_BYTES >> 20} MiB and "
            f"was not kept. Do not repeat it as it is. The result began:\n{text[:_SHOWN_OF_TOO_LONG]}"
        ), {}
    images = tuple(file for file in files if isinstance(file, Image))
    documents = tuple(replace(f, text=redact(f.text)) for f in files if isinstance(f, Document))
    return text, {"images": images, "documents": documents} if files else {}


def is_too_large(result: Any) -> bool:
    """Whether it would take too much of one event in the journal."""
    return len(to_json(result)) > MAX_RESULT_BYTES


def _text(data: Any, attach: Callable[[Any], str]) -> str:
    if isinstance(data, Unreadable):
        kind = data.strip("<>")
    elif isinstance(data, str):
        return data
    else:
        try:
            return json.dumps(data, ensure_ascii=False, default=attach)
        except ValueError:  # an integer of more digits than Python will write
            kind = type(data).__name__
    return f"The call succeeded, but its result, of type {kind}, cannot be written as text."
