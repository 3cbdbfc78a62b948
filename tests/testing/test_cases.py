import asyncio

import pytest

from agentgraph import Agent, GraphError, ModelError, Usage, Workspace, open_store
from agentgraph.models import Message
from agentgraph.testing import Case, ScriptedModel, arun_cases, call, run_cases
from tests.testing.shop import guarded_add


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
    assert "2 of 7 passed (29%). Mean per case: 2.1 steps, 10 tokens" in str(report)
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
    with pytest.raises(GraphError, match="takes an Agent, not a Graph"):
        run_cases(echo().graph, [Case("a", "a")])
    with pytest.raises(GraphError, match="one or more cases"):
        run_cases(echo(), [])
    with pytest.raises(GraphError, match="concurrency must be"):
        run_cases(echo(), [Case("a", "a")], concurrency=0)
    with pytest.raises(GraphError, match="not 4"):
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
