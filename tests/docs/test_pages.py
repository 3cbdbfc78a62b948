"""Every page's examples run, and its links lead somewhere."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

from docs.reference import api_page
from tests.loopback import Loopback, completion, tool_call

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *sorted((ROOT / "docs").glob("*.md"))]
NEEDS = {
    "chat.md": "ag_ui",
    "mcp.md": "mcp",
    "serving.md": "ag_ui",
    "tracing.md": "opentelemetry",
    "tutorial.md": "ag_ui",
}
RUN_AGAINST_SERVERS = {"deployment.md"}  # by the tests of the distributed layer
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def text_of(page):
    return page.read_text(encoding="utf-8")


def program_of(page):
    """The page with all but its Python blocks blanked, so that a traceback has its line numbers."""
    parts = re.split(r"^```python$(.*?)^```$", text_of(page), flags=re.M | re.S)
    return "".join(part if i % 2 else "\n" * part.count("\n") for i, part in enumerate(parts))


def stand_in_for_openai(request):
    """Calls the first tool with its required arguments, then answers."""
    tools = request.json.get("tools")
    if not tools or request.json["messages"][-1]["role"] == "tool":
        return completion("A scripted answer.")
    function = tools[0]["function"]
    return completion(
        "",
        tool_call(
            function["name"], **dict.fromkeys(function["parameters"].get("required", ()), "1")
        ),
    )


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if program_of(page).strip() and page.name not in RUN_AGAINST_SERVERS],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, monkeypatch):
    if page.name in NEEDS and not importlib.util.find_spec(NEEDS[page.name]):
        pytest.skip(f"{NEEDS[page.name]} is not installed")
    Path("page.py").write_text(program_of(page), encoding="utf-8")
    with Loopback(then=stand_in_for_openai) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "a-key-for-the-loopback-server")
        done = subprocess.run(
            [sys.executable, "page.py"], stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
    assert done.returncode == 0, done.stderr


@every_page
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```$|`[^`\n]*`", "", text_of(page), flags=re.M | re.S)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings
            ], link


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", text_of(ROOT / "README.md")))
    assert listed == {page.name for page in PAGES if page.parent.name == "docs"}


def test_the_api_page_is_up_to_date_and_every_public_name_has_a_docstring():
    pytest.importorskip("agentgraph.serve", reason="needs the serve extra", exc_type=ImportError)
    assert text_of(ROOT / "docs" / "api.md") == api_page(), "run: python -m docs.reference"
