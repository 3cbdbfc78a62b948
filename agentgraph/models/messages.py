"""The messages of a conversation. All are deeply immutable, so drafts of a state share them."""

import base64
import mimetypes
from os import PathLike
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import ConfigDict, GetPydanticSchema
from pydantic.dataclasses import dataclass
from pydantic_core import core_schema

from agentgraph.support.text import encodable

_TEXT = core_schema.json_or_python_schema(
    json_schema=core_schema.str_schema(),  # JSON cannot hold a lone surrogate
    python_schema=core_schema.no_info_before_validator_function(
        lambda value: encodable(value) if isinstance(value, str) else value,
        core_schema.str_schema(),
    ),
)
Text = Annotated[str, GetPydanticSchema(lambda *_: _TEXT)]
_CONFIG = ConfigDict(extra="forbid", defer_build=True)


@dataclass(frozen=True, config=_CONFIG)
class ToolCall:
    """A model's request to run a tool. `arguments` is JSON text as the model wrote it."""

    id: Text
    name: Text
    arguments: Text = "{}"


@dataclass(frozen=True, config=_CONFIG)
class Image:
    """A picture in a query or a tool's result: a `data:` URL, or one that the provider fetches."""

    url: str

    @classmethod
    def from_bytes(cls, data: bytes, media_type: str = "image/png") -> "Image":
        """The image with these bytes."""
        return cls(f"data:{media_type};base64,{base64.b64encode(data).decode()}")

    @classmethod
    def from_file(cls, path: str | PathLike[str]) -> "Image":
        """The image in a file, whose suffix gives its type."""
        media_type = mimetypes.guess_type(path)[0] or ""
        if not media_type.startswith("image/"):
            raise ValueError(f"{path} has no image suffix. Use Image.from_bytes(data, media_type).")
        return cls.from_bytes(Path(path).read_bytes(), media_type)


@dataclass(frozen=True, config=_CONFIG)
class Echo:
    """JSON text, such as signed reasoning, that goes back to the provider it came from alone."""

    provider: str
    data: Text


@dataclass(frozen=True, config=_CONFIG)
class Message:
    """One turn. A `tool` message is the result of the call that `tool_call_id` names."""

    compares_exactly: ClassVar[bool] = True  # so a commit may check a long history with ==

    role: Literal["system", "user", "assistant", "tool"]
    text: Text = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: Text = ""
    is_error: bool = False
    images: tuple[Image, ...] = ()
    reasoning: Text = ""
    echo: Echo | None = None
