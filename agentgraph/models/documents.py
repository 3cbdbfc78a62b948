"""PDFs and text files for a model to read."""

import base64
import codecs
import re
from html import escape
from os import PathLike
from pathlib import Path

from pydantic.dataclasses import dataclass

from agentgraph.models.fields import CONFIG, Text
from agentgraph.state.memo import Memo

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
        data = base64.b64decode(self.url.removeprefix(_INLINE))
        return _pages.remember(self, len(_PAGE.findall(data)) or len(data) // _BYTES_PER_PAGE + 1)

    def quoted(self) -> str:
        """A text document as part of a prompt."""
        text = self.text.replace("</document>", "&lt;/document>")
        return f'<document name="{escape(self.name)}">\n{text}\n</document>'
