import subprocess
import sys
from pathlib import Path

import pytest

from agentgraph import open_store
from agentgraph.targets import load_target
from agentgraph.testing import backtest
from tests.cli.driving import cli, cli_json, refusal, write
from tests.loopback import completion, tool_call

SHOP = """
    from agentgraph import Agent, ModelError, Usage
    from agentgraph.models import Price
    from agentgraph.testing import ScriptedModel, call

    def refund(amount: int) -> str:
        with open("paid.txt", "a") as ledger:
            print(amount, file=ledger)
        return "paid"

    def made(factor=1, answer="Thank you."):
        def reply(request):
            last = request.messages[-1]
            return answer if last.role == "tool" else call("refund", amount=int(last.text) * factor)

        model = ScriptedModel(reply, usage=Usage(1000, 0), price=Price(10, 10))
        return Agent(model, tools=refund, name="shop", display="off")

    agent, generous, curt, broken = made(), made(10), made(answer="No."), made(1, ModelError("key"))

    def polite(result):
        return "Thank" in result.run.text

    def faulty(result):
        return 1 / 0
"""


@pytest.fixture(autouse=True)
def ids():
    write("shop.py", SHOP)
    agent = load_target("shop.py:agent").subject
    with open_store(".agentgraph/runs.db") as store:
        runs = [
            agent.run(str(n), store=store, thread=f"t{n}", tags={"even": str(n % 2 == 0)})
            for n in range(1, 13)
        ]
    yield [run.id for run in runs]
    assert len(Path("paid.txt").read_text().split()) == 12


def test_it_gates_on_changed_actions():
    assert "12 cases: 12 the same." in cli("backtest", "shop.py:agent").stdout
    assert "12 changed only the answer" in cli("backtest", "shop.py:curt").stdout
    said = cli("backtest", "shop.py:generous", "--draw", "report.html", code=1).stdout
    assert "It would have called refund(amount=120), recorded 12." in said
    assert "refund: higher amount" in Path("report.html").read_text(encoding="utf-8")
    cli("backtest", "shop.py:generous", "--ignore", "refund.amount")


def test_with_a_control_it_gates_on_scores():
    words = "backtest", "shop.py:curt", "--against", "shop.py:agent", "--scorer", "shop.py:polite"
    report = cli_json(*words, code=1)
    assert report["failed"] == ["The score polite fell beyond noise."]
    assert (report["compare"]["polite"]["high"], report["control"]["means"]) == (-1, {"polite": 1})
    assert report["results"][0]["actions"][0]["arguments"] == {"amount": 12}
    assert "too few cases to tell" in cli(*words, "--limit", "9").stdout


def test_it_does_not_pass_if_nothing_was_tested():
    assert "No case finished" in cli("backtest", "shop.py:broken", code=1).stdout
    said = cli("backtest", "shop.py:agent", "--scorer", "shop.py:faulty", code=1).stdout
    assert "The scorer faulty failed on every case." in said


def test_a_run_in_a_bare_thread_writes_nothing():
    write(
        "pooled.py",
        """
        from concurrent.futures import ThreadPoolExecutor

        from agentgraph import Agent, open_store
        from agentgraph.testing import ScriptedModel, judge
        from shop import made

        def prompt(deps):
            with ThreadPoolExecutor() as pool, open_store(".agentgraph/runs.db") as store:
                pool.submit(made().run, "5").exception()
                pool.submit(made().run, "5", store=store).exception()
            return "Help."

        agent = Agent(made().model, prompt, made().tools, name="shop", deps=str).bind("deps")
        fair = judge(ScriptedModel('{"reason": "", "grade": 5}'), "It is fair.")
        """,
    )
    words = "backtest", "pooled.py:agent", "--limit", "1", "--scorer", "pooled.py:fair"
    report = cli_json(*words, code=1)
    assert report["failed"][0].endswith("It would have called refund(amount=5).")
    assert (report["means"], len(cli_json("runs"))) == ({"fair": 1}, 12)


def test_it_picks_runs(ids):
    def picked(*words):
        return [r["id"] for r in cli_json("backtest", "shop.py:agent", *words)["results"]]

    assert picked("--limit", "2") == [ids[11], ids[10]]
    assert picked("--tag", "even=False", "--limit", "2", "--since", "1h") == [ids[10], ids[8]]
    assert picked("--thread", "t3", "--graph", "shop", "--since", "2020-01-31") == [ids[2]]
    assert picked("--run", ids[0][:8], "--run", "last") == [ids[0], ids[11]]
    assert "No runs of shop match" in refusal("backtest", "shop.py:agent", "--until", "1h")


def test_the_ceiling_holds_for_both_sides_together():
    words = "--against", "shop.py:agent", "--max-cost", "0.1", "--concurrency", "1"
    report = cli_json("backtest", "shop.py:agent", *words)
    assert (len(report["results"]), len(report["control"]["results"])) == (3, 3)
    assert report["cut_short"].startswith("It stopped after 3 of 12")


def test_each_side_has_its_own_model(server):
    def reply(request):
        if request.json["messages"][-1]["role"] == "tool":
            return completion("Thank you.")
        return completion(
            "", tool_call("refund", amount=12 if request.json["model"] == "old" else 13)
        )

    server.then = reply
    words = "--model", "openai:new", "--against-model", "openai:old", "--limit", "1"
    report = cli_json("backtest", "shop.py:agent", *words, code=1)
    assert [side["results"][0]["outcome"] for side in (report, report["control"])] == [
        "changed_actions",
        "same",
    ]


def test_an_exported_case_fails_until_the_agent_is_mended(ids):
    def test(folder):
        command = [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider", folder]
        return subprocess.run(command, capture_output=True, text=True).stdout

    cli("backtest", "shop.py:generous", "--limit", "1", "--pytest", "pinned", code=1)
    with open_store(".agentgraph/runs.db") as store:
        agent = load_target("shop.py:generous").subject
        [result] = backtest(agent, ids[:1], store=store, ignore={"refund": ["amount"]}).results
    assert all(path.exists() for path in result.export("shop.py:generous", "pinned"))
    said = test("pinned")
    assert "It would have called refund(amount=120), recorded 12." in said
    assert "1 failed, 1 passed" in said
    write("shop.py", SHOP.replace("made(10)", "made()"))
    assert "2 passed" in test("pinned")


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["--since", "yesterday"], "is no time"),
        (["--ignore", "amount"], "takes CALL.ARGUMENT"),
        (["--scorer", "shop.py:kind"], "no function shop.py:kind"),
        (["--draw", "report.svg"], "Use .html"),
        (["--max-cost", "0"], "must be a positive number"),
        (["--reuse-replies", "--model", "local"], "would not be asked"),
    ],
)
def test_bad_options_are_refused_before_any_case(words, problem):
    assert problem in refusal("backtest", "shop.py:agent", *words)
