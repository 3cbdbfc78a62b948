"""Where an exception was raised, as data. No variable's value is read."""

import linecache
import os
import re
import sysconfig
from dataclasses import dataclass
from functools import cache, lru_cache
from traceback import walk_tb
from types import FrameType

from agentgraph.support.secrets import MASK, names_a_secret, redact
from agentgraph.support.text import encodable, shorten

_OUTERMOST, _INNERMOST = 10, 40
_LONGEST_LINE = 300
_OWN_MODULE = re.compile(r"agentgraph\.(?!graphs\b)")
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
# Such as password="…" or "Authorization": "…", written into the source.
_NAMED_TEXT = re.compile(
    r"""(\b[\w-]+)(["'\]]*\s*(?::\s*\w+\s*=|[:=]=?)\s*\w{0,2}(["']))(.*?)(?=\3|$)"""
)
_URL_PASSWORD = re.compile(r"(://[^\s:/@]*:)[^\s/@]+(?=@)")


@dataclass(frozen=True, slots=True)
class Frame:
    """One line of a traceback. One that `is_library` is in Python itself or an installed package."""

    file: str
    line: int
    function: str
    code: str
    is_library: bool


def frames_of(error: BaseException, secrets: list[str]) -> tuple[Frame, ...]:
    """The traceback, outermost first. Of agentgraph's own frames, only one that raised is kept."""
    walked = list(walk_tb(error.__traceback__))
    kept = [place for place in walked[:-1] if not _is_own(place[0])] + walked[-1:]
    del kept[_OUTERMOST:-_INNERMOST]
    return tuple(_frame(frame, line or 0, secrets) for frame, line in kept)


def _is_own(frame: FrameType) -> bool:
    return bool(_OWN_MODULE.match(str(frame.f_globals.get("__name__"))))


def _frame(frame: FrameType, line: int, secrets: list[str]) -> Frame:
    path, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
    code = redact(linecache.getline(path, line).strip(), secrets)
    return _cleaned(path, module, line, frame.f_code.co_name, code)


@lru_cache(maxsize=1024)
def _cleaned(path: str, module: str, line: int, function: str, code: str) -> Frame:
    file = _INSTALLED.sub("", path).removeprefix(_standard_library())
    is_library = file != path or path.startswith("<frozen")
    if module.startswith("agentgraph."):
        file, is_library = f"{module.replace('.', '/')}.py", bool(_OWN_MODULE.match(module))
    file = file.replace(_home(), f"~{os.sep}", 1) if file.startswith(_home()) else file
    code = _URL_PASSWORD.sub(rf"\1{MASK}", shorten(code, _LONGEST_LINE))
    code = _NAMED_TEXT.sub(lambda m: m[1] + m[2] + MASK if names_a_secret(m[1]) else m[0], code)
    return Frame(encodable(file), line, function, encodable(code), is_library)


@cache
def _home() -> str:
    """Left out, so that a run that is passed on does not name its user."""
    return os.path.expanduser("~") + os.sep  # noqa: PTH111 (which never raises)


@cache
def _standard_library() -> str:
    return sysconfig.get_path("stdlib") + os.sep
