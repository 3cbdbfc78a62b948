"""The viewer as one HTML file, which loads nothing and runs only its own script."""

import base64
import hashlib
import html
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from pydantic_core import to_json

from agentgraph.journal.fold import Record
from agentgraph.view.document import run_document
from agentgraph.view.wording import one_line

_SCRIPTS = ("dom.js", "journal.js", "picture.js", "timeline.js", "calls.js", "step.js", "viewer.js")


def read_assets(package: str, names: Iterable[str]) -> str:
    """The files with these names in a package's `assets` folder, joined."""
    return "\n".join((files(package) / "assets" / name).read_text("utf-8") for name in names)


@dataclass(frozen=True, slots=True)
class Page:
    """The viewer's code and styles, with more of each. The scripts share one scope."""

    script: str
    style: str

    @classmethod
    def extending_viewer(cls, script: str, style: str = "") -> "Page":
        """The viewer, followed by the code that starts it."""
        scripts = read_assets("agentgraph.view", _SCRIPTS)
        styles = read_assets("agentgraph.view", ["base.css", "viewer.css"])
        return cls(f'"use strict";\n{scripts}\n{script}', f"{styles}\n{style}")

    def html(self, title: str, data: Any = None, *, may_connect: bool = False) -> str:
        """The page, with `data` as JSON for the script. `may_connect` lets it call its own server."""
        policy = (
            f"default-src 'none'; script-src {_digest(self.script)}; style-src {_digest(self.style)}; "
            "img-src data:; base-uri 'none'; form-action 'none'"
        ) + ("; connect-src 'self'" if may_connect else "")
        # Without a `<`, nothing in the data can end its element.
        payload = to_json(data).decode().replace("<", "\\u003c")
        return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{html.escape(one_line(title, 120))}</title>
<style>{self.style}</style>
</head>
<body>
<noscript>This page needs JavaScript.</noscript>
<script type="application/json" id="data">{payload}</script>
<script>{self.script}</script>
</body>
</html>
"""


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def run_page(record: Record) -> str:
    """The page that steps through a run."""
    page = Page.extending_viewer(read_assets("agentgraph.view", ["standalone.js"]))
    return page.html(f"{record.top.shape.name} · run {record.id}", run_document(record))


def notebook_frame(record: Record) -> str:
    """That page in a frame, which keeps it and the notebook out of each other's reach."""
    return (
        f'<div><iframe title="Run {html.escape(record.id)}" sandbox="allow-scripts" '
        'style="width: 100%; height: 640px; border: 1px solid #8884; border-radius: 8px" '
        f'srcdoc="{html.escape(run_page(record))}"></iframe></div>'
    )
