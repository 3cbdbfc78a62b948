"""Both sides of docs/from-langgraph.md run, and their assertions hold."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs/from-langgraph.md"

# What the page's LangGraph blocks leave out. The model plays a script.
THEIR_PRELUDE = """
import operator
from typing import Annotated, TypedDict

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, interrupt

class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self

asking = AIMessage("", tool_calls=[{"id": "1", "name": "refund", "args": {"amount": 5}}])
model = Scripted(messages=iter([asking, "It is refunded."]))
"""
THEIR_CHECKS = """
assert [message.text for message in result["messages"][2:]] == ["refunded 5", "It is refunded."]
assert builder.compile().invoke({"amount": 5})["log"] == []
"""


def code(language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL))


def run(python, program):
    assert "assert" in program
    Path("page.py").write_text(program, encoding="utf-8")
    offline = os.environ | {"LANGSMITH_TRACING_V2": "false", "LANGSMITH_TRACING": "false"}
    result = subprocess.run([python, "page.py"], capture_output=True, text=True, env=offline)
    assert result.returncode == 0, result.stderr


def test_the_agentgraph_blocks():
    run(sys.executable, code("python"))


def test_the_langgraph_blocks():
    python = os.environ.get("LANGGRAPH_PYTHON")
    if not (python or find_spec("langchain")):
        pytest.skip("needs langchain, here or in the interpreter that LANGGRAPH_PYTHON names")
    run(python or sys.executable, THEIR_PRELUDE + code("py") + THEIR_CHECKS)
