"""The text of a `SKILL.md`, read as leniently as other agents read it."""

import re
from typing import Any, NamedTuple

from agentgraph.support.text import shorten, visible

MAX_DESCRIPTION_CHARACTERS = 4000
_FRONT_MATTER = re.compile(
    r"\s*---[ \t]*\n(.*?)^(?:---|\.\.\.)[ \t]*$(.*)", re.DOTALL | re.MULTILINE
)
_FIELD = re.compile(r"""^["']?([\w-]+)["']?[ \t]*:(?!//)""", re.MULTILINE)
_COMMENT = re.compile(r"^#.*", re.MULTILINE)
_HTML_COMMENT = re.compile(r"\s*<!--.*?-->", re.DOTALL)


class Manifest(NamedTuple):
    """`name` is empty if it gives none. One that is not `is_listed` is for a person to ask for."""

    name: str
    description: str
    body: str
    is_listed: bool


def parse_manifest(text: str) -> Manifest:
    """Raises ValueError if it has nothing to tell a model."""
    notice = _HTML_COMMENT.match(text)  # such as a licence
    parts = _FRONT_MATTER.match(text, notice.end() if notice else 0)
    if not parts and re.match(r"\s*---[ \t]*\n\s*[\w-]+:", text):
        raise ValueError("its front matter does not end. Close it with a line of ---.")
    front, body = (parts[1], parts[2].strip()) if parts else ("", text.strip())
    fields = _fields(front.replace("\N{NO-BREAK SPACE}", " "))  # as pasted from a web page
    name, hidden = (_value(fields.get(key, "")) for key in ("name", "disable-model-invocation"))
    description, when = (
        _value(fields.get(key, ""), is_prose=True) for key in ("description", "when-to-use")
    )
    description = f"{description or _opening(body)} {when}".strip()
    if not description:
        raise ValueError("it has neither a description nor instructions.")
    description = visible(shorten(description, MAX_DESCRIPTION_CHARACTERS))
    return Manifest(name, description, body, hidden.lower() not in ("true", "yes", "on", "1"))


def _fields(front: str) -> dict[str, str]:
    """The source of each field. Each is read by itself, so that no other's mistake can spoil it."""
    indent = re.match(r"\n*([ \t]*)", front)
    front = re.sub(f"(?m)^{indent[1]}", "", front) if indent and indent[1] else front
    pieces = _FIELD.split(front)
    keys = (key.lower().replace("_", "-") for key in pieces[1::2])
    return dict(zip(keys, pieces[2::2], strict=True))


def _value(source: str, is_prose: bool = False) -> str:
    """A field's text on one line. It stays as typed where YAML would refuse it or take it apart."""
    import yaml

    text = _COMMENT.sub("", source)
    # In prose, YAML would drop whatever follows " #".
    if text.strip() and (not is_prose or text.lstrip()[0] in "\"'>|"):
        try:
            root: Any = yaml.compose(f"key: {text}", yaml.BaseLoader)
            node = root.value[0][1]
            text = node.value if isinstance(node, yaml.ScalarNode) else text
        except (yaml.YAMLError, RecursionError):
            text = re.sub(
                r"""^(?:[>|][+-]?\s|(["'])(.*)\1$)""", r"\2", text.strip(), flags=re.DOTALL
            )
    return " ".join(text.split())


def _opening(body: str) -> str:
    """The first paragraph, with any headings above it."""
    lines: list[str] = []
    for paragraph in re.split(r"\n\s*\n", body):
        lines += paragraph.splitlines()
        if not all(line.startswith("#") for line in paragraph.splitlines()):
            break
    return shorten(" ".join(" ".join(line.lstrip("#") for line in lines).split()), 500)
