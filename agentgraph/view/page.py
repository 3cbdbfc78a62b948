"""The viewer as one HTML file, which loads nothing and runs only its own script."""

import base64
import hashlib
import html
from collections.abc import Iterable
from importlib.resources import files
from typing import Any

from pydantic_core import to_json

from agentgraph.journal.fold import Record
from agentgraph.view.document import run_document
from agentgraph.view.facts import NO_STANDINGS, Standings
from agentgraph.view.wording import one_line

_SCRIPTS = (
    *("dom.js", "words.js", "journal.js", "search.js", "messages.js", "errors.js", "calls.js"),
    *("step.js", "picture.js", "list.js", "timeline.js", "talk.js", "conversation.js"),
    *("totals.js", "waterfall.js", "toolbar.js", "detail.js", "viewer.js"),
)
_STYLES = ("base.css", "viewer.css", "conversation.css", "time.css")


def read_assets(package: str, names: Iterable[str]) -> str:
    """The files with these names in a package's `assets` folder, joined."""
    return "\n".join((files(package) / "assets" / name).read_text("utf-8") for name in names)


def viewer_page(
    title: str, data: Any, script: str, style: str = "", *, may_connect: bool = False
) -> str:
    """A page with the viewer, the `script` that starts it, and `data` as JSON for that script.

    The scripts share one scope. `may_connect` lets them call the page's own server.
    """
    script = f'"use strict";\n{read_assets("agentgraph.view", _SCRIPTS)}\n{script}'
    style = f"{read_assets('agentgraph.view', _STYLES)}\n{style}"
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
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
<style>{style}</style>
</head>
<body>
<noscript>This page needs JavaScript.</noscript>
<script type="application/json" id="data">{payload}</script>
<script>{script}</script>
</body>
</html>
"""


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def run_page(record: Record, standings: Standings = NO_STANDINGS) -> str:
    """The page that steps through a run."""
    script = read_assets("agentgraph.view", ["standalone.js"])
    return viewer_page(
        f"{record.top.shape.name} · run {record.id}", run_document(record, standings), script
    )


def notebook_frame(record: Record, standings: Standings) -> str:
    """That page in a frame, which keeps it and the notebook out of each other's reach."""
    return (
        f'<div><iframe title="Run {html.escape(record.id)}" sandbox="allow-scripts" '
        'style="width: 100%; height: 640px; border: 1px solid #8884; border-radius: 8px" '
        f'srcdoc="{html.escape(run_page(record, standings))}"></iframe></div>'
    )
