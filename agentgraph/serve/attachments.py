"""The pictures and documents that come with a caller's message."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import HTTPException
from pydantic import BaseModel

from agentgraph.models import Document, Image

_PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_MOST_FILES = 20


class SentImage(BaseModel, extra="forbid"):
    """A PNG, JPEG, GIF or WebP, as a `data:` URL."""

    url: str


class SentDocument(BaseModel, extra="forbid"):
    """A PDF or a text as a `data:` URL, or else a `text`."""

    url: str = ""
    name: str = ""
    text: str = ""


@dataclass(frozen=True)
class Attachment:
    """A file as it was sent in `field`: a `data:` URL, or else a document's `text`."""

    field: str
    url: str = ""
    name: str = ""
    text: str = ""


def attachments_in(**fields: Sequence[SentImage | SentDocument | str]) -> list[Attachment]:
    """The files in these fields of a body that starts a run. A string is a URL."""
    return [
        Attachment(f"{field}.{index}", **({"url": one} if isinstance(one, str) else dict(one)))
        for field, files in fields.items()
        for index, one in enumerate(files)
    ]


def checked_files(files: Sequence[Attachment], max_bytes: int) -> dict[str, Any]:
    """The `images` and `documents` of a run. A file that is bad or too large gets a 4xx."""
    found: dict[str, list[Any]] = {}
    room = max_bytes
    for number, file in enumerate(files, 1):
        try:
            kind, data = _content(file)
            room -= len(data) + len(file.name)
            if room < 0 or number > _MOST_FILES:
                raise HTTPException(
                    413,
                    f"{file.field}: Content Too Large. A message may have {_MOST_FILES} files, "
                    f"with {max_bytes} bytes in all.",
                )
            if kind in _PICTURES and data:
                found.setdefault("images", []).append(Image.from_bytes(data, kind))
            elif kind.startswith("image/") or file.field.startswith("images"):
                raise ValueError("A picture must be a PNG, JPEG, GIF or WebP.")
            else:
                document = Document.from_bytes(data, file.name)
                if kind == "application/pdf" and not document.url:
                    raise ValueError("It does not begin as a PDF does.")
                found.setdefault("documents", []).append(document)
        except ValueError as error:
            raise HTTPException(422, f"{file.field}: {error}") from None
    return found


def _content(file: Attachment) -> tuple[str, bytes]:
    if file.text and not file.url:
        return "text/plain", file.text.encode()
    head, _, content = file.url.partition(";base64,")
    # Whoever fetched another URL, we or a provider's server nearby, would do so for a stranger.
    if file.text or not (head.startswith("data:") and content):
        raise ValueError("Send the file itself, as a URL of the form data:TYPE;base64,CONTENT.")
    try:
        return head[5:].partition(";")[0].lower(), base64.b64decode(content, validate=True)
    except ValueError:
        raise ValueError("Its content is not base64.") from None
