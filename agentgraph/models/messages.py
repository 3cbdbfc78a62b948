"""The messages of a conversation. All are deeply immutable, so drafts of a state share them."""

import base64
import mimetypes
from dataclasses import field, replace
from os import PathLike
from pathlib import Path
from typing import ClassVar, Literal

from pydantic.dataclasses import dataclass

from agentgraph.journal.usage import stored_unless
from agentgraph.models.documents import Document
from agentgraph.models.fields import CONFIG, Text


@dataclass(frozen=True, config=CONFIG)
class ToolCall:
    """A model's request to run a tool. `arguments` is JSON text as the model wrote it."""

    id: Text
    name: Text
    arguments: Text = "{}"


@dataclass(frozen=True, config=CONFIG)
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


@dataclass(frozen=True, config=CONFIG)
class Echo:
    """JSON text, such as signed reasoning, that goes back to the provider it came from alone.

    With a `prefix`, it is valid only after the conversation that has that hash. `hint` is what the
    provider added to the end of that conversation.
    """

    provider: str
    data: Text
    prefix: str = field(default="", metadata=stored_unless(""))
    hint: Text = field(default="", metadata=stored_unless(""))


@dataclass(frozen=True, config=CONFIG)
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
    documents: tuple[Document, ...] = field(default=(), metadata=stored_unless(()))


def with_texts_inline(message: Message) -> Message:
    """`message` with its text documents as the start of its text, which any model can read."""
    texts = [document.quoted() for document in message.documents if not document.url]
    if not texts:
        return message
    pdfs = tuple(document for document in message.documents if document.url)
    return replace(message, text="\n\n".join([*texts, message.text]).rstrip(), documents=pdfs)
