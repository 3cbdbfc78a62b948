from pathlib import Path

import pytest
from typer.testing import CliRunner

from agentgraph import open_store
from agentgraph.cli.app import app
from tests.view.samples import Order, orders

ORDERS = "tests.view.samples:orders"


def command(*words):
    return CliRunner().invoke(app, words)


@pytest.fixture
def ids():
    with open_store(".agentgraph/runs.db") as store:
        return [orders.run(Order(trouble=t), store=store).id for t in ("none", "none", "timeout")]


def test_draw_a_graph():
    assert command("draw", "refund").stdout == "Picture: graph.svg\n"
    assert "guards pay" in Path("graph.svg").read_text("utf-8")
    assert not Path(".agentgraph").exists()


def test_draw_an_agent_with_no_model_at_hand():
    assert command("draw", "quadratic", "agent.mmd").exit_code == 0
    assert '|"finalAnswer"|' in Path("agent.mmd").read_text("utf-8")


def test_draw_a_run(ids):
    command("draw", "last", "last.html")
    command("draw", ids[0][:8], "first.mmd")
    assert ids[2] in Path("last.html").read_text("utf-8")
    assert '"2<br>paid"' in Path("first.mmd").read_text("utf-8")


def test_draw_many_runs(ids):
    command("draw", ORDERS, "--runs")
    command("draw", ORDERS, "newest.svg", "--runs", "--limit", "2")
    assert "3 runs" in Path("runs.svg").read_text("utf-8")
    assert "2 runs" in Path("newest.svg").read_text("utf-8")


def test_diff(ids):
    result = command("diff", ids[0][:8], "last", "--draw", "diff.svg")
    assert result.exit_code == 0
    assert "The paths part at step 1 (charge):\n  A  charge --paid--> ship --> END" in result.stdout
    assert "the paths part here" in Path("diff.svg").read_text("utf-8")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("draw refund graph.gif", "names no format"),
        ("draw refund graph.html", "steps through one run"),
        ("draw refund --runs", "There is no run of refund"),
        ("draw last --runs", "names a run"),
        ("draw nonsense", "There is no target"),
        ("diff last zzz", "There is no run 'zzz'"),
        ("diff last last --store elsewhere.db", "There is no store"),
    ],
)
def test_a_mistake_gets_one_line(ids, words, message):
    result = command(*words.split())
    assert result.exit_code == 2
    assert message in result.stderr
    assert result.output.count("\n") == 1
