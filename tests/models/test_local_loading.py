"""Where the local model finds its files, and what it makes of other templates and processors."""

import asyncio
import json
import os
import subprocess
import sys

import pytest

from agentgraph.errors import ModelError
from agentgraph.models import Message, Request, ToolSpec
from agentgraph.models.local import LocalModel
from agentgraph.models.local.download import model_folder
from tests.models.real_models import SMALL_MODEL, real_model_marks

pytestmark = real_model_marks()

CAPITAL = Request([Message("user", "What is the capital of France?")])
ASK_IN_NEW_PROCESS = """
import asyncio, sys
from agentgraph.models import Message, Request
from agentgraph.models.local import LocalModel
request = Request([Message("user", "What is the capital of France?")])
print(asyncio.run(LocalModel(sys.argv[1]).generate(request)).message.text)
"""
TEMPLATE_WITH_TOOLS = """
{%- if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}
{%- for call in message.tool_calls %}OPEN{{ call.function | tojson }}CLOSE{% endfor -%}
<|im_end|>\n{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"""


@pytest.fixture
def folder(tmp_path):
    """The small model, as links that a test may remove or replace."""
    copy = tmp_path / "model"
    copy.mkdir()
    for file in model_folder(SMALL_MODEL).iterdir():
        (copy / file.name).symlink_to(file.resolve())
    return copy


def edit(file, **changes):
    settings = json.loads(file.read_bytes())
    file.unlink()
    file.write_text(json.dumps({**settings, **changes}))


def ask(model, request=CAPITAL):
    return asyncio.run(model.generate(request))


def ask_without_a_hub(model_id, **environment):
    return subprocess.run(
        [sys.executable, "-c", ASK_IN_NEW_PROCESS, model_id],
        env={**os.environ, "HF_HUB_OFFLINE": "1", **environment},
        capture_output=True,
        text=True,
    )


def test_a_cached_model_runs_offline_quietly_and_without_bf16_instructions():
    model_folder(SMALL_MODEL)
    done = ask_without_a_hub(SMALL_MODEL, ONEDNN_MAX_CPU_ISA="AVX2")
    assert "Paris" in done.stdout
    assert done.stderr == ""


@pytest.mark.skipif(sys.platform != "linux", reason="reads what GNU OpenMP prints")
def test_torchs_threads_do_not_spin_unless_the_user_says_so(monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    ask(LocalModel(SMALL_MODEL, max_tokens=1))
    assert "OMP_WAIT_POLICY" not in os.environ
    for own, sleeps in (({}, True), ({"OMP_WAIT_POLICY": "ACTIVE"}, False)):
        done = ask_without_a_hub(SMALL_MODEL, OMP_DISPLAY_ENV="VERBOSE", OMP_NUM_THREADS="1", **own)
        assert ("GOMP_SPINCOUNT = '0'" in done.stderr) is sleeps


def test_a_model_that_cannot_be_downloaded_is_named():
    last_line = ask_without_a_hub("owner/name").stderr.splitlines()[-1]
    assert "ModelError: owner/name is not a folder and could not be downloaded" in last_line


def test_a_path_that_does_not_exist_is_named():
    with pytest.raises(ModelError, match="'/no/such/folder' is neither a folder nor a hub id"):
        ask(LocalModel("/no/such/folder"))


def test_pickled_weights_are_refused_and_a_failed_load_is_tried_again(folder):
    model = LocalModel(folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match=r"has no model\.safetensors"):
        ask(model)
    (folder / "pytorch_model.bin").rename(folder / "model.safetensors")
    assert "Paris" in ask(model).message.text


def test_code_that_comes_with_a_model_is_never_run(folder, tmp_path):
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit(folder / "config.json", model_type="own", auto_map=classes)
    with pytest.raises(ModelError, match=r"could not be loaded.*custom code"):
        ask(LocalModel(folder))
    assert not (tmp_path / "ran").exists()


def test_a_model_without_a_chat_template_is_refused(folder):
    edit(folder / "tokenizer_config.json", chat_template=None)
    with pytest.raises(ModelError, match="no chat template"):
        ask(LocalModel(folder))


def test_a_reply_ends_where_the_window_does(folder):
    size = ask(LocalModel(folder)).usage.input_tokens
    edit(folder / "config.json", max_position_embeddings=size + 2)
    reply = ask(LocalModel(folder))
    assert (reply.finish, reply.usage.output_tokens) == ("context_window", 2)


@pytest.mark.parametrize(
    ("opening", "closing"),
    [("<call>", "</call>"), ("<jupyter_code>", "<jupyter_output>"), ("", "")],
)
def test_calls_follow_a_template_that_has_its_own_format(folder, opening, closing):
    template = TEMPLATE_WITH_TOOLS.replace("OPEN", opening).replace("CLOSE", closing)
    edit(folder / "tokenizer_config.json", chat_template=template)
    model = LocalModel(folder, max_tokens=60)
    schema = {"properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    tools = [ToolSpec("visit", "Visit a city.", schema)]

    called = ask(model, Request(CAPITAL.messages, tools, "visit")).message
    assert [(c.name, c.arguments) for c in called.tool_calls] == [("visit", '{"city": "Paris"}')]

    result = Message("tool", "Done.", tool_call_id=called.tool_calls[0].id)
    history = [*CAPITAL.messages, called, result]
    assert ask(model, Request(history, tools, "none")).message.tool_calls == ()
    reply = ask(model, Request(history, tools, "auto")).message
    assert reply.text or reply.tool_calls
