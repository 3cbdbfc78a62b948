import shlex
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from agentgraph.extras import how_to_install

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize("extra", ["local", "mcp", "otel", "postgres", "temporal", "ui"])
def test_the_command_needs_no_clone(extra):
    _, _, *packages = shlex.split(how_to_install(extra).split("`")[1])
    declared = PROJECT["optional-dependencies"][extra]
    assert {Requirement(p).name for p in packages} == {Requirement(p).name for p in declared}


def test_a_clone_that_is_not_installed_gets_its_own_command(monkeypatch):
    def requires(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "requires", requires)
    assert how_to_install("ui") == 'In your clone of agentgraph, run: pip install ".[ui]"'
