import asyncio
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import pytest

from agentgraph import Agent, GraphError, ModelError, Usage, Workspace, open_store
from agentgraph.graphs import refund
from agentgraph.models import Message
from agentgraph.testing import Case, ScriptedModel, arun_cases, call, run_cases
from tests.testing.shop import guarded_add


@dataclass
class User:
    name: str


def reply(request):
    last = request.messages[-1]
    if last.text == "break":
        return ModelError("busy")
    return call("add", a=1) if last.text == "add" else f"You said {last.text}"


def echo(**options):
    return Agent(ScriptedModel(reply, usage=Usage(8, 2)), tools=guarded_add, **options)


def test_every_case_is_run_judged_and_stored(capsys):
    cases = [
        Case("break", ""),
        Case("hi", "said hi"),
        Case("hi", "bye"),
        Case("add", lambda run: run.output == "You said 2", answers={"add": True}),
        Case("add", "2"),
        Case("hi", lambda run: 1 / 0),
        Case("hi", lambda run: None),
    ]
    with open_store("runs.db") as store:
        report = run_cases(echo(), cases, store=store)
        assert {info.id for info in store.runs()} == {result.run.id for result in report.results}
    assert [result.problem for result in report.results] == [
        "ModelError: busy",
        None,
        "'bye' is not in 'You said hi'",
        None,
        "It paused on 'add'. Give the case answers.",
        "The check raised ZeroDivisionError: division by zero",
        "The check gave None for 'You said hi'",
    ]
    assert [(r.steps, r.tokens) for r in report.results[:4]] == [(0, 0), (2, 10), (2, 10), (6, 20)]
    assert report.pass_rate == 2 / 7
    assert "2 of 7 passed (29%)." in str(report)
    assert "Mean per case: 2.1 steps, 10 tokens" in str(report)
    assert str(report).splitlines()[2].strip() == "ModelError: busy"
    assert capsys.readouterr() == ("", "")


def test_each_case_has_a_fresh_conversation():
    agent = echo(messages=[Message(role="user", text="example")], display="off")
    agent.run("earlier")
    report = run_cases(agent, [Case("a", "a"), Case("b", "b")], concurrency=1)
    sent = [[m.text for m in request.messages] for request in agent.model.requests[1:]]
    assert sent == [["example", "a"], ["example", "b"]]
    assert (len(agent.messages), agent.usage.total_tokens, len(report.store.runs())) == (3, 10, 2)


def test_each_case_has_its_own_workspace():
    def push(workspace: Workspace):
        workspace["items"].append(1)

    model = ScriptedModel(lambda r: call("push") if len(r.messages) == 1 else "ok")
    agent = Agent(model, tools=push, workspace={"items": []})
    case = Case("push", lambda run: run.state.workspace == {"items": [1]})
    assert (run_cases(agent, [case] * 3).pass_rate, agent.workspace) == (1, {"items": []})


def test_concurrency_is_reached_and_bounded():
    async def main():
        barrier, inside, seen = asyncio.Barrier(3), set(), []

        async def slow(request):
            inside.add(request.messages[0].text)
            seen.append(len(inside))
            await asyncio.wait_for(barrier.wait(), 30)
            inside.remove(request.messages[0].text)
            return "ok"

        cases = [Case(str(n), "ok") for n in range(9)]
        report = await arun_cases(Agent(ScriptedModel(slow)), cases, concurrency=3)
        return report.pass_rate, max(seen)

    assert asyncio.run(main()) == (1, 3)


@pytest.mark.parametrize("progress", [True, False])
def test_a_terminal_shows_a_bar(monkeypatch, capsys, progress):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    run_cases(echo(), [Case("a", "a"), Case("b", "b")], progress=progress)
    assert ("2/2" in capsys.readouterr().err) == progress


def test_bad_arguments():
    with pytest.raises(GraphError, match="a graph's is its state"):
        run_cases(echo().graph, [Case("a", "a")])
    with pytest.raises(GraphError, match="one or more cases"):
        run_cases(echo(), [])
    with pytest.raises(GraphError, match="concurrency must be"):
        run_cases(echo(), [Case("a", "a")], concurrency=0)
    with pytest.raises(GraphError, match=r"not 4\. .* scorers="):
        Case("2+2?", 4)


@pytest.mark.parametrize(
    ("reply", "passes"),
    [
        *((text, True) for text in ("5", "It is 5.", "x=5, so", "5.0", "Steps 1-5")),
        *((text, False) for text in ("15", "50", "0.5", "5.5", "It is -5", "5,000")),
    ],
)
def test_an_expected_number_is_not_found_inside_another(reply, passes):
    report = run_cases(Agent(ScriptedModel(reply)), [Case("2+3?", "5")], progress=False)
    assert report.results[0].passed == passes


def test_a_case_has_deps_tags_and_a_history():
    closed = []

    @contextmanager
    def make(tags):
        yield User(tags["user"])
        closed.append(tags["user"])

    model = ScriptedModel(lambda request: " ".join(m.text for m in request.messages))
    agent = Agent(model, lambda user: f"Help {user.name}.", deps=User)
    history = [Message("user", "a"), Message("assistant", "b")]
    cases = [
        Case("c", "Help ada. a b c", messages=history, tags={"user": "ada"}),
        Case("d", lambda run: run.tags == {"user": "bob"}, tags={"user": "bob"}),
    ]
    assert run_cases(agent, cases, make_deps=make, concurrency=1).pass_rate == 1
    assert closed == ["ada", "bob"]
    assert run_cases(agent.bind(make=make), cases).pass_rate == 1
    assert "needs deps" in run_cases(agent, cases).results[0].problem


def test_a_graph_runs_on_each_cases_state_and_deps():
    class Fake(refund.Bank):
        def refund(self, amount: float, reference: str) -> str:
            return "fake"

    async def is_paid(run):
        return run.state.receipt == "fake"

    cases = [
        Case(refund.Ticket(amount=5), is_paid, answers={"refund": yes}) for yes in (True, False)
    ]
    report = run_cases(refund.graph, [*cases, Case(refund.Ticket(amount=5))], make_deps=Fake)
    assert [r.outcome for r in report.results] == ["same", "changed_answer", "unfinished"]
    assert [action.name for action in report.results[0].actions] == ["refund", "refund"]
    assert not Path("refunds.txt").exists()


@pytest.mark.parametrize("score", [0.05, 1, Decimal("0.5")])
def test_a_score_is_no_pass(score):
    [result] = run_cases(echo(), [Case("hi", lambda run: score)]).results
    assert (result.passed, "scorers=" in result.problem) == (False, True)


def test_every_case_is_scored_even_if_it_or_a_scorer_raises():
    async def ends(result):
        return result.run.status == "done"

    scorers = {"ends": ends, "length": lambda r: len(r.run.output), "vague": lambda r: float("nan")}
    report = run_cases(echo(), [Case("hi"), Case("break")], scorers=scorers)
    assert report.means == {"ends": 0.5, "length": 5.5, "vague": 0}
    assert "The scorer length failed on 1 case, each of which counts as 0" in str(report)


def test_trials_show_which_cases_pass_every_time():
    agent = Agent(ScriptedModel(["yes", "yes", "yes", "no"]))
    report = run_cases(agent, [Case("a", "yes"), Case("b", "yes")], trials=2, concurrency=1)
    assert (report.pass_rate, report.always_pass_rate) == (0.75, 0.5)
    assert [result.trial for result in report.results] == [0, 1, 0, 1]


def test_a_case_begins_with_the_lead_whoever_had_the_agents_own_conversation():
    billing = Agent(ScriptedModel(lambda _: "Billing."), name="billing")
    model = ScriptedModel([call("transfer_to_billing"), "Lead."])
    agent = Agent(model, handoffs=[billing], display="off")
    agent.run("My bill.")
    assert run_cases(agent, [Case("Hi.", "Lead.")]).pass_rate == 1
