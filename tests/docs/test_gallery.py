import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from agentgraph.targets.target import bundled_names, load_code
from docs.images.gallery.make import draw_all

DOCS = Path(__file__).parents[2] / "docs"


def words_in(picture):
    """A picture's labels, which unlike its layout are the same under every Graphviz."""
    return sorted(text.text or "" for text in ElementTree.parse(picture).findall(".//{*}text"))


@pytest.mark.parametrize("name", bundled_names())
def test_the_gallery_shows_the_example(name):
    page = (DOCS / "gallery.md").read_text(encoding="utf-8")
    assert f"## {name}\n" in page
    assert f"agentgraph run {name}\n" in page
    assert f"(images/gallery/{name}.svg)" in page


def test_the_pictures_are_those_of_todays_graphs(tmp_path):
    draw_all(tmp_path)
    fresh = {path.name: words_in(path) for path in tmp_path.glob("*.svg")}
    committed = {path.name: words_in(path) for path in DOCS.glob("images/gallery/*.svg")}
    assert "critique" in fresh["reflection.svg"]
    assert committed == fresh, "Draw them again: python -m docs.images.gallery.make"


def test_the_inputs_on_the_page_are_valid():
    page = (DOCS / "gallery.md").read_text(encoding="utf-8")
    commands = re.findall(r"agentgraph run (\w+) '(.*)'", page)
    assert commands
    for name, given in commands:
        load_code(name, Path.cwd()).subject.state_type.model_validate_json(given)


def test_type_checkers_find_every_example_in_a_clone():
    stubs = {path.stem: path.read_text() for path in DOCS.parent.glob("agentgraph/graphs/*.pyi")}
    assert stubs == {name: f"from graphs.{name} import *\n" for name in bundled_names()}
