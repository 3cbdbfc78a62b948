"""The messages of a conversation. All are deeply immutable, so drafts of a state share them."""

import base64
import codecs
import mimetypes
import re
from collections.abc import Iterable
from dataclasses import field, replace
from html import escape
from os import PathLike
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import ConfigDict, GetPydanticSchema
from pydantic.dataclasses import dataclass
from pydantic_core import core_schema

from agentgraph.journal.usage import stored_unless
from agentgraph.support.memo import Memo
from agentgraph.support.text import encodable

_TEXT = core_schema.json_or_python_schema(
    json_schema=core_schema.str_schema(),  # JSON cannot hold a lone surrogate
    python_schema=core_schema.no_info_before_validator_function(
        lambda value: encodable(value) if isinstance(value, str) else value,
        core_schema.str_schema(),
    ),
)
Text = Annotated[str, GetPydanticSchema(lambda *_: _TEXT)]
CONFIG = ConfigDict(extra="forbid", defer_build=True)


PDF = "application/pdf"
MAX_BYTES = 20 * 2**20  # in base64, that still fits the 32 MB of a request to Claude
_INLINE = f"data:{PDF};base64,"
_PAGE = re.compile(rb"/Type\s*/Page\b")
_BYTES_PER_PAGE = 50_000
_pages: Memo[int] = Memo()


@dataclass(frozen=True, config=CONFIG)
class Document:
    """A file in a query or a tool's result: a PDF at `url`, or else `text`.

    `url` is a `data:` URL, or one that the provider fetches. The model is told the `name`.
    """

    url: str = ""
    name: Text = ""
    text: Text = ""

    def __post_init__(self) -> None:
        if self.url and (self.text or not self.url.startswith((_INLINE, "https://", "http://"))):
            raise ValueError(
                "A document is either the URL of a PDF or a text. "
                "Use Document.from_file(path), Document(url) or Document(text=...)."
            )

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "") -> "Document":
        """The PDF or the text that these bytes hold."""
        called = name or "The document"
        if len(data) > MAX_BYTES:
            raise ValueError(f"{called} is over the limit of {MAX_BYTES >> 20} MiB. Split it.")
        if data[:1024].removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"%PDF-"):
            return cls(_INLINE + base64.b64encode(data).decode(), name)
        if name.lower().endswith(".pdf"):
            raise ValueError(f"{called} does not begin as a PDF does. Save or download it again.")
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            text = data.decode("utf-16" if is_wide else "utf-8-sig")
        except UnicodeError:
            text = "\0"
        if "\0" in text:
            raise ValueError(f"{called} is neither a PDF nor UTF-8 text. Save it as one of those.")
        return cls(name=name, text=text.replace("\r\n", "\n"))

    @classmethod
    def from_file(cls, path: str | PathLike[str]) -> "Document":
        """The PDF or the text in a file, under the file's name."""
        with Path(path).open("rb") as file:
            return cls.from_bytes(file.read(MAX_BYTES + 1), Path(path).name)

    @property
    def file_name(self) -> str:
        """A PDF's name, for servers that tell its type by the suffix."""
        name = self.name or "document"
        return name if name.lower().endswith(".pdf") else f"{name}.pdf"

    @property
    def pages(self) -> int:
        """A guess at a PDF's pages, by its size if they are compressed out of sight. A text has 0."""
        if not self.url.startswith(_INLINE):
            return 1 if self.url else 0
        if pages := _pages.by_id(id(self)):
            return pages
        try:
            data = base64.b64decode(self.url.removeprefix(_INLINE))
        except ValueError:  # the provider refuses it, and later turns then leave it out
            data = b""
        return _pages.remember(self, len(_PAGE.findall(data)) or len(data) // _BYTES_PER_PAGE + 1)

    def quoted(self) -> str:
        """A text document as part of a prompt."""
        text = self.text.replace("</document>", "&lt;/document>")
        return f'<document name="{escape(self.name)}">\n{text}\n</document>'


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
    """Data that came with a reply and must go back with it, such as signed reasoning, as JSON.

    It is sent only to `provider`, the server and model that gave it. If there is a `prefix`, it is
    sent only while the earlier conversation still has that hash. `hint` is the instruction that
    was added to the end of that conversation, and has to be added there again.
    """

    provider: str
    data: Text
    prefix: str = field(default="", metadata=stored_unless(""))
    hint: Text = field(default="", metadata=stored_unless(""))


@dataclass(frozen=True, config=CONFIG)
class Message:
    """One message. A `tool` message is the result of the call that `tool_call_id` names.

    An agent sets `sent_characters` on one that was too long or was refused. From then on it sends
    only that much of the text, and none of the files. A result `is_verbatim` if it holds the mask
    for secrets as the tool wrote it, and hides none.
    """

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
    sent_characters: int | None = field(default=None, metadata=stored_unless(None))
    is_verbatim: bool = field(default=False, metadata=stored_unless(False))


def with_texts_inline(message: Message) -> Message:
    """`message` with its text documents as the start of its text, which any model can read."""
    texts = [document.quoted() for document in message.documents if not document.url]
    if not texts:
        return message
    pdfs = tuple(document for document in message.documents if document.url)
    return replace(message, text="\n\n".join([*texts, message.text]).rstrip(), documents=pdfs)


def history_problem(messages: Iterable[Message]) -> str | None:
    """Why a provider would refuse these messages, if it would."""
    unanswered: set[str] = set()
    for index, message in enumerate(messages):
        if message.role == "tool":
            if message.tool_call_id not in unanswered:
                return f"message {index} is a result for {message.tool_call_id!r}, which is no open call"
            unanswered.remove(message.tool_call_id)
            continue
        if unanswered:
            return f"the call {min(unanswered)!r} has no result before message {index}"
        unanswered = {call.id for call in message.tool_calls}
        if unanswered and message.role != "assistant":
            return f"message {index} has tool calls, but is not the assistant's"
        if len(unanswered) < len(message.tool_calls) or "" in unanswered:
            return f"the calls of message {index} lack distinct ids"
    return f"the call {min(unanswered)!r} has no result" if unanswered else None
