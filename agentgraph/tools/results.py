"""What a tool returns, turned into the text and files that the journal keeps and the model reads."""

import dataclasses
import json
import re
from collections import UserString
from collections.abc import (
    AsyncIterable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
    Set,
    ValuesView,
)
from contextlib import suppress
from dataclasses import replace
from enum import Enum
from operator import not_
from types import NoneType
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_json, to_jsonable_python

from agentgraph.models.messages import Document, Image
from agentgraph.state.log import Log
from agentgraph.state.patch import Patch
from agentgraph.support.secrets import redact
from agentgraph.support.text import encodable

MAX_RESULT_BYTES = 48 * 2**20
_SHOWN_OF_TOO_LONG = 10_000
_ATTACHED = (Image, Document)
_DEEPEST = 100
_LEAST_PER_VALUE = 3
_ADDRESS = re.compile(r" at 0x[0-9A-Fa-f]{6,}")
_SINGLE = str | UserString | bytes | bytearray | Enum
_SCALARS = {NoneType, bool, int, float}


class _Unreadable(str):
    """Stands for an object of which only the type can be shown."""


class Masked(str):
    """A tool's text in which the tool itself has masked a secret."""


class ResultReader:
    """Turns any return value into JSON data, with its labels and without memory addresses.

    Past `MAX_RESULT_BYTES` it `is_full`, and reads no further. Images and documents stay as they
    are. It raises only what a generator, a cursor or the like raises, which is the tool's own
    error. Libraries are recognised by their methods, and never imported.
    """

    def __init__(self) -> None:
        self._room = MAX_RESULT_BYTES
        self._within: set[int] = set()
        self.has_masked = False

    @property
    def is_full(self) -> bool:
        """Whether the result has proved too long."""
        return self._room < 0

    def data(self, value: Any) -> Any:
        """`value` as JSON data."""
        cls = type(value)
        if cls is str or cls is Masked:
            self._room -= len(value) + _LEAST_PER_VALUE
            self.has_masked |= cls is Masked
            return str(value)
        self._room -= _LEAST_PER_VALUE + (value.bit_length() // 4 if cls is int else 0)
        if cls in _SCALARS or isinstance(value, _ATTACHED):
            return value
        if id(value) in self._within or len(self._within) > _DEEPEST:
            return "..."
        self._within.add(id(value))
        try:
            return self._composite(value)
        finally:
            self._within.remove(id(value))

    async def data_from(self, values: AsyncIterable[Any]) -> list[Any]:
        """The items of an async generator."""
        items = []
        async for value in values:
            items.append(self.data(value))
            if self.is_full:
                break
        return items

    def _composite(self, value: Any) -> Any:
        cls = type(value)
        if cls is list or cls is tuple or cls is Log:
            return self._list(value)
        if isinstance(value, Mapping):
            return self._labelled(value.items())
        if isinstance(value, _SINGLE) or _has(cls, "__pydantic_serializer__"):
            return self._single(value)
        if dataclasses.is_dataclass(cls):
            return self._labelled(
                (f.name, getattr(value, f.name, None)) for f in dataclasses.fields(cls)
            )
        if (table := _table(value)) is not None:
            return {"columns": self._list(table[0]), "rows": self._list(map(list, table[1]))}
        if (labels := _labels(value)) is not None:
            return self._labelled(zip(labels, value, strict=False))
        if _has(cls, "fetchone", "rowcount") and getattr(value, "description", ()) is None:
            return {"rowcount": value.rowcount}
        if _has(cls, "tolist"):  # an array, whose own text leaves out the middle
            # As a list, a time in nanoseconds would be a bare number.
            is_time = getattr(getattr(value, "dtype", None), "kind", "") in ("m", "M")
            return self.data((value.astype(str) if is_time else value).tolist())
        if _has(cls, "to_pylist") or _has(cls, "to_list"):
            return self.data(value.to_pylist() if _has(cls, "to_pylist") else value.to_list())
        if isinstance(value, Iterator | Sequence | Set | ValuesView):
            return self._list(value)
        return self._single(value)

    def _list(self, values: Iterable[Any]) -> list[Any]:
        items = []
        for value in values:
            items.append(self.data(value))
            if self.is_full:
                break
        return items

    def _labelled(self, pairs: Iterable[tuple[Any, Any]]) -> Any:
        """An object, or a list of pairs if a label comes twice, as after a join."""
        read = []
        for key, value in pairs:
            label = self.data(key)
            label = label if isinstance(label, str) else json.dumps(label, default=str)
            read.append((label, self.data(value)))
            if self.is_full:
                break
        return labelled if len(labelled := dict(read)) == len(read) else list(map(list, read))

    def _single(self, value: Any) -> Any:
        # The tool has done its work, so nothing that goes wrong here may pass for its failure.
        try:
            data = to_jsonable_python(
                value, fallback=lambda v: None if v is value else self.data(v)
            )
        except Exception:
            data = None
        if data is not None:
            return self.data(data)
        text = ""
        for spell in (repr, str):
            with suppress(Exception):
                text = spell(value)
        if text and not _ADDRESS.search(text):
            return self.data(text)
        if attributes := _attributes(value):
            return self._labelled(attributes)
        if _has(type(value), "__iter__") and (items := self._list(value)):
            return items
        if text and not text.startswith("<"):
            return self.data(_ADDRESS.sub("", text))
        return _Unreadable(f"<{type(value).__name__}>")


def _has(cls: type, *names: str) -> bool:
    # Of the class, since a row or a frame has an attribute for each column.
    return all(hasattr(cls, name) for name in names)


def _table(value: Any) -> tuple[Iterable[Any], Iterable[Iterable[Any]]] | None:
    """The columns and rows of a frame, a structured array or a database's cursor."""
    cls = type(value)
    if _has(cls, "to_frame", "reset_index"):
        return _table(value.to_frame("value" if value.name is None else value.name))
    if _has(cls, "itertuples", "reset_index"):  # pandas
        index = value.index
        if any(index.names) or list(index) != list(range(len(index))):
            value = value.reset_index(allow_duplicates=True)
        return value.columns, value.itertuples(index=False, name=None)
    if _has(cls, "iter_rows", "columns", "height"):  # Polars
        return value.columns, value.iter_rows()
    if _has(cls, "fetchone") and (columns := getattr(value, "description", None)):
        rows = iter(value.fetchone, None)
        return [c[0] for c in columns], (r.values() if isinstance(r, Mapping) else r for r in rows)
    if _has(cls, "dtype", "ndim") and value.ndim == 1 and getattr(value.dtype, "names", None):
        return value.dtype.names, value
    return None


def _labels(value: Any) -> Any:
    """The names of a row's values, in their order."""
    cls = type(value)
    if issubclass(cls, Sequence) and _has(cls, "_fields"):  # a named tuple, SQLAlchemy
        return value._fields
    if issubclass(cls, Sequence) and _has(cls, "keys"):  # sqlite3, psycopg2, asyncpg
        return value.keys()
    if _has(cls, "dtype", "ndim", "__len__") and not value.ndim:  # NumPy
        return getattr(value.dtype, "names", None)
    return None


def _attributes(value: Any) -> list[tuple[str, Any]]:
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())]
    found = []
    for name in [*getattr(value, "__dict__", ()), *slots]:
        with suppress(Exception):
            found += [] if name.startswith("_") else [(name, getattr(value, name))]
    return found


class ToolResult(BaseModel):
    """A call's text and files, and its changes to the workspace's data and live objects."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    text: str = ""
    images: tuple[Image, ...] = ()
    documents: tuple[Document, ...] = Field(default=(), exclude_if=lambda documents: not documents)
    is_verbatim: bool = Field(default=False, exclude_if=not_)
    workspace: Patch = []
    live: dict[str, str] | None = None

    def or_text(self) -> "ToolResult | str":
        """The text alone if there is no more to say, which is how the journal keeps most results."""
        return self if self.images or self.documents or self.is_verbatim else self.text


def render(data: Any, is_cut: bool = False, redact: Callable[[str], str] = redact) -> ToolResult:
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
        return ToolResult(
            text=f"The call ran, but its result is over the limit of {MAX_RESULT_BYTES >> 20} MiB and "
            f"was not kept. Do not repeat it as it is. The result began:\n{text[:_SHOWN_OF_TOO_LONG]}"
        )
    images = tuple(file for file in files if isinstance(file, Image))
    documents = tuple(replace(f, text=redact(f.text)) for f in files if isinstance(f, Document))
    return ToolResult(text=text, images=images, documents=documents)


def is_too_large(result: Any) -> bool:
    """Whether it would take too much of one event in the journal."""
    return len(to_json(result)) > MAX_RESULT_BYTES


def _text(data: Any, attach: Callable[[Any], str]) -> str:
    if isinstance(data, _Unreadable):
        kind = data.strip("<>")
    elif isinstance(data, str):
        return data
    else:
        try:
            return json.dumps(data, ensure_ascii=False, default=attach)
        except ValueError:  # an integer of more digits than Python will write
            kind = type(data).__name__
    return f"The call succeeded, but its result, of type {kind}, cannot be written as text."
