import json

import pytest

from agentgraph.targets.target import load_target
from tests.cli.driving import cli, cli_json, write
from tests.distributed import apps

QUIZ = """
from agentgraph import END, Graph, State

class Quiz(State):
    messages: list[str] = []
    answer: int = 0

def solve(quiz: Quiz) -> None:
    quiz.answer = 42

graph = Graph(Quiz, {solve: END})
"""


@pytest.fixture
def via(database, temporal, monkeypatch, tmp_path):
    monkeypatch.setenv("AGENTGRAPH_STORE", database)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "temporal.toml"))
    return ["--temporal", temporal.address]


def test_a_graph_with_messages_and_an_answer_is_no_agent(database, temporal, via):
    from tests.distributed.fleet import serving

    write("quiz.py", QUIZ)
    with serving(database, temporal, load_target("quiz.py").subject):
        assert json.loads(cli("run", "quiz.py", *via).stdout) == {"messages": [], "answer": 42}


def test_json_has_an_agents_text_though_only_workers_have_its_code(database, temporal, via):
    from tests.distributed.fleet import serving

    with serving(database, temporal, apps.careful):
        cli("run", f"{apps.__file__}:careful", "b", *via, code=3)
        assert cli_json("approve", "last", *via)["output"] == "All paid."
