"""What a tool's call gives back, as the journal keeps it and the model reads it."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ConfigDict
from pydantic_core import to_jsonable_python

from agentgraph.models.messages import Image
from agentgraph.state.patch import Patch
from agentgraph.support.secrets import redact
from agentgraph.support.text import encodable


class ToolResult(BaseModel):
    """A result with more than text: images, or changes to the workspace's data and live objects."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    text: str = ""
    images: tuple[Image, ...] = ()
    workspace: Patch = []
    live: dict[str, str] | None = None


def render(value: Any, redact: Callable[[str], str] = redact) -> tuple[str, tuple[Image, ...]]:
    """Any return value as text, with its images set apart."""
    parts = value if isinstance(value, list | tuple) else [value]
    images = tuple(part for part in parts if isinstance(part, Image))
    rest = [part for part in parts if not isinstance(part, Image)] if images else [value]
    text = "\n".join(map(_text, rest))
    return encodable(redact(text)), images


def _text(value: Any) -> str:
    if isinstance(value, str):
        return str.__str__(value)
    # The tool has done its work, so nothing that goes wrong here may pass for its failure.
    for spell in (_as_json, repr):
        with suppress(Exception):
            return spell(value)
    return f"The call succeeded, but its result, of type {type(value).__name__}, cannot be written as text."


def _as_json(value: Any) -> str:
    data = to_jsonable_python(value, fallback=_describe)
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)


def _describe(value: Any) -> Any:
    if hasattr(value, "tolist"):  # an array, whose own text leaves out the middle
        return value.tolist()
    cls: Any = type(value)
    if cls.__str__ is object.__str__ and cls.__repr__ is object.__repr__:
        return {
            k: v for k, v in getattr(value, "__dict__", {}).items() if k[:1] != "_"
        } or cls.__name__
    return str(value)
