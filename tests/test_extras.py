import shlex
import sys
import tomllib
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from agentgraph.support.extras import how_to_install

CLONE = Path(__file__).parents[1]
EXTRAS = tomllib.loads((CLONE / "pyproject.toml").read_text())["project"]["optional-dependencies"]
PIP = [sys.executable, "-m", "pip", "install"]
UV = ["uv", "pip", "install", "--python", sys.executable]


def command(extra):
    return shlex.split(how_to_install(extra).removeprefix("Run: "))


@pytest.mark.parametrize("extra", ["local", "mcp", "otel", "postgres", "serve", "temporal", "ui"])
def test_one_command_names_this_interpreter_and_the_extras_own_packages(extra):
    words = command(extra)
    installer = PIP if find_spec("pip") else UV
    assert words[: len(installer)] == installer
    named = {Requirement(word).name for word in words[len(installer) :]}
    assert named == {Requirement(line).name for line in EXTRAS[extra]}


def test_an_interpreter_without_pip_gets_uv(monkeypatch):
    monkeypatch.setitem(sys.modules, "pip", None)
    assert command("otel")[:-1] == UV


def test_a_clone_that_is_not_installed_is_named_by_its_path(monkeypatch):
    def requires(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "requires", requires)
    assert command("ui")[-1] == f"{CLONE}[ui]"
