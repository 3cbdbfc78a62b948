"""What the local model says before it loads anything. Nothing here needs torch."""

import asyncio
import subprocess
import sys

import pytest

from agentgraph.errors import ModelError
from agentgraph.models import Image, Message, Model, Request, ToolSpec
from agentgraph.models.local import LocalModel

HELLO = [Message("user", "Hello.")]


def test_a_device_that_does_not_exist_is_named(tmp_path):
    with pytest.raises(ModelError, match="device must be"):
        LocalModel(device="gpu")
    pytest.importorskip("transformers", reason="needs the local extra")
    from agentgraph.models.local.network import load_network

    with pytest.raises(ValueError, match="no device cuda:99, only cpu"):
        load_network(tmp_path, "cuda:99")


def test_it_is_a_model_with_a_name(tmp_path):
    assert isinstance(LocalModel(), Model)
    assert LocalModel().name == "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    assert LocalModel(tmp_path).name == str(tmp_path)


def test_making_one_imports_no_heavy_package():
    code = (
        "import sys; from agentgraph.models.local import LocalModel; LocalModel();"
        "print({'torch', 'transformers', 'llguidance', 'huggingface_hub'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_missing_extra_is_one_line_with_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModelError, match=r"^[^\n]*needs torch.*pip install.*torch>=.*$"):
        asyncio.run(LocalModel().generate(Request(HELLO)))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"id_or_folder": ""}, "folder or a hub id"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(ModelError, match=words):
        LocalModel(**options)


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        (Request([]), "no messages"),
        (Request([Message("user", images=(Image.from_bytes(b"x"),))]), "no images"),
        (Request(HELLO, tool_choice="required"), "it has none"),
        (
            Request(HELLO, [ToolSpec("add")], "sum"),
            "'sum' matches none of the request's tools .add",
        ),
    ],
)
def test_impossible_requests_are_refused(asked, words):
    with pytest.raises(ModelError, match=words):
        asyncio.run(LocalModel().generate(asked))
