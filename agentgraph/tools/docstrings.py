"""A docstring, split into the tool's description and those of its parameters, with nothing lost."""

import inspect
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import takewhile
from typing import Any, NamedTuple

from agentgraph.support.functions import defining_function, layers_of

_GOOGLE_TITLES = ("Keyword Args", "Keyword Arguments", "Kwargs", "Other Parameters")
_EMPTY_SECTION = re.compile(r"^(?:[\w ]+:|[\w ]+\n-{3,}) *\n(?=\0)(?:\0?\n)*+(?=\S|\Z)", re.M)
_TAKEN = "\0"


class Entry(NamedTuple):
    """What a docstring says of one parameter."""

    text: str
    type: str


def docstring_of(fn: Any) -> str | None:
    """The function's docstring, else that of the method it overrides or of the callable object."""
    sources = [defining_function(fn)]
    for layer in layers_of(fn):
        if inspect.ismethod(layer):
            owner = layer.__self__ if inspect.isclass(layer.__self__) else type(layer.__self__)
            # Not by getattr, which on a decorated method would make this tool again.
            sources += filter(None, (vars(base).get(layer.__name__) for base in owner.__mro__))
        elif inspect.isclass(layer):
            return (
                "\n\n".join(filter(None, map(_own, (layer, vars(layer).get("__init__"))))) or None
            )
        elif not (inspect.isroutine(layer) or isinstance(layer, partial)):
            sources += type(layer).__mro__[:-1]
    return next(filter(None, map(_own, sources)), None)


def _own(source: Any) -> str:
    text = source and source.__doc__
    return inspect.cleandoc(text) if isinstance(text, str) else ""


def read_docstring(text: str, names: Collection[str]) -> tuple[str, dict[str, Entry]]:
    """`text` without its entries for the parameters in `names`, and those entries.

    The parsers drop what they do not know, so the description is what is left of the text itself.
    """
    if not names or not ("\n" in text or text.startswith(":")):
        return text, {}
    lines, entries = text.splitlines(), dict[str, Entry]()
    for found in _parameters_in(text):
        own = [name.strip(" \\*") for name in found.arg_name.split(",")]
        about = (found.description or "").strip().splitlines()
        if not about or any(name in entries or name not in names for name in own):
            continue
        head = re.compile(rf"\s*([:@]\w+ (.* )?)?{re.escape(found.arg_name)}\s*([(:]|$)")
        for block in _blocks(lines, head):
            if about[0].strip() in (written := "\n".join(lines[block])):
                # In Sphinx's style, the parser adds any paragraph that follows to the last entry.
                count = len(list(takewhile(written.__contains__, map(str.strip, about))))
                entry = Entry("\n".join(about[:count]).strip(), found.type_name or "")
                entries |= dict.fromkeys(own, entry)
                for part in (block, *_blocks(lines, re.compile(rf"\s*[:@]type {own[0]}:"))):
                    lines[part] = [_TAKEN] * len(lines[part])
                break
    rest = _EMPTY_SECTION.sub("", "\n".join(lines) + "\n").replace(f"{_TAKEN}\n", "")
    return re.sub(r"\n{3,}", "\n\n", rest).strip(), entries


def _parameters_in(text: str) -> Iterator[Any]:
    from docstring_parser import ParseError

    for parse in _parsers():
        with suppress(ParseError):
            # A parser takes the first line for a summary, and dedents the others without it.
            yield from parse(f"\n{text}").params


@cache
def _parsers() -> list[Any]:
    from docstring_parser import epydoc, google, numpydoc, rest

    more = [google.Section(title, "param", google.SectionType.MULTIPLE) for title in _GOOGLE_TITLES]
    usual = [section for section in google.DEFAULT_SECTIONS if section.key == "param"]
    return [google.GoogleParser([*usual, *more]).parse, numpydoc.parse, rest.parse, epydoc.parse]


def _blocks(lines: list[str], head: re.Pattern[str]) -> Iterator[slice]:
    """Each line that `head` matches, with the lines that are indented under it."""
    for start, line in enumerate(lines):
        if head.match(line):
            deeper = " " * (len(line) - len(line.lstrip()) + 1)
            end = start + 1
            while end < len(lines) and (lines[end].startswith(deeper) or not lines[end].strip()):
                end += 1
            while not lines[end - 1].strip():
                end -= 1
            yield slice(start, end)
