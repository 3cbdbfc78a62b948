"""Telling whether the function behind a tool is still the one that a person approved."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import CodeType
from typing import Any
from zlib import crc32

from agentgraph.support.functions import defining_function, name_of

# Stored approvals name a tool's module, so ours keep the names that they were first stored under.
_STORED_NAMES = {"agentgraph.tools.mcp.tools": "agentgraph.tools.mcp_tools"}


@dataclass(frozen=True)
class Origin:
    """A function's name, module and a hash of its code, as a run stores them.

    A method, closure or partial `is_bound`: it has data that those three do not show. In an agent
    with no name, `owner` is a hash of the system prompt, which stands in for that data.
    """

    name: str
    module: str
    code: int
    is_bound: bool
    owner: int | None = None

    def may_be(self, earlier: "Origin") -> bool:
        """Whether this is `earlier`, at most edited or moved."""
        owners = {self.owner, earlier.owner} - {None}
        is_same = self.module == earlier.module or self.code == earlier.code
        return self.name == earlier.name and is_same and len(owners) < 2


def origin_of(fn: Callable[..., Any]) -> Origin:
    """Where `fn` comes from."""
    source = defining_function(fn)
    code = getattr(source, "__code__", None)
    words = (
        [code.co_names, [c for c in code.co_consts if not isinstance(c, CodeType | frozenset)]]
        if code
        else []
    )
    return Origin(
        getattr(source, "__qualname__", name_of(source)).rpartition("<locals>.")[2],
        _module(getattr(source, "__globals__", {}).get("__file__") or ""),
        crc32(ascii(words).encode()),
        source is not fn or bool(getattr(source, "__closure__", None)),
    )


@lru_cache(maxsize=256)
def _module(file: str) -> str:
    """The module's name, even where it runs as a script."""
    path = Path(file)
    parts = [path.stem]
    while file and (path := path.parent).name and (path / "__init__.py").is_file():
        parts.insert(0, path.name)
    name = ".".join(parts)
    return _STORED_NAMES.get(name, name)
