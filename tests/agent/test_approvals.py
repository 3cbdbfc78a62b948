import os
import subprocess
import sys
from pathlib import Path

import pytest

from agentgraph import (
    AnswerError,
    ConflictError,
    Decision,
    DriftError,
    Usage,
    Workspace,
    open_store,
    tool,
)
from agentgraph.models.messages import history_problem
from agentgraph.testing import call
from tests.agent.agents import add, agent_for, results, roles


def payer(script, mode="always", **options):
    paid = []

    @tool(requires_approval=mode)
    def pay(workspace: Workspace, amount: float, currency: str = "EUR"):
        paid.append(amount)
        workspace["total"] = workspace.get("total", 0) + amount
        return "paid"

    return agent_for(script, [pay, add], usage=Usage(1, 1), **options), paid


def pay(amount):
    return call("pay", amount=amount)


def test_the_approver_sees_the_validated_arguments_and_cannot_change_them():
    seen = []

    async def approver(tool, arguments):
        seen.append((tool.name, dict(arguments)))
        arguments["amount"] = 999
        return True

    agent, paid = payer([[pay("5"), pay("much"), call("add", a=1, b=2)], "ok"], approver=approver)
    agent.run("Go.")
    assert (seen, paid) == ([("pay", {"amount": 5.0, "currency": "EUR"})], [5.0])


def test_a_denial_is_the_calls_result_and_the_others_go_on():
    def approver(tool, arguments):
        return Decision(arguments["amount"] < 10, reason=f"About {arguments['amount']}.")

    agent, paid = payer([[pay(50), pay(5)], pay(60), "ok"], approver=approver)
    run = agent.run("Go.")
    assert paid == [5]
    assert run.path == [
        "think",
        "approve",
        "act",
        "observe",
        "think",
        "approve",
        "observe",
        "think",
        "finalize",
    ]
    denial, _, remark = agent.model.requests[1].messages[-3:]
    assert (denial.text, denial.is_error) == (
        "The user denied this call. Reason: About 50.0.",
        True,
    )
    assert (remark.role, remark.text[-10:]) == ("user", "About 5.0.")


@pytest.mark.parametrize(
    ("mode", "asked"), [("once", [1, 4]), ("always", [1, 2, 3, 4]), ("never", [])]
)
def test_a_permanent_approval_holds_for_a_once_tool_and_one_run(mode, asked):
    seen = []

    def approver(tool, arguments):
        seen.append(arguments["amount"])
        return Decision(True, permanent=True)

    agent, paid = payer([[pay(1), pay(2)], pay(3), "ok", pay(4), "ok"], mode, approver=approver)
    agent.run("Go.")
    agent.run("More.")
    assert (seen, paid) == (asked, [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("approver", "error"),
    [
        (lambda tool, arguments: "no", AnswerError),
        (lambda tool, arguments: 1, AnswerError),
        (lambda tool, arguments: Decision("no"), ValueError),
        (lambda tool, arguments: 1 / 0, ZeroDivisionError),
    ],
)
def test_an_approver_that_raises_or_answers_oddly_runs_nothing(approver, error):
    agent, paid = payer([[call("add", a=1, b=2), pay(5)]], approver=approver)
    with pytest.raises(error):
        agent.run("Go.")
    assert (paid, results(agent)) == ([], ["This call did not run."] * 2)


def test_with_nobody_to_ask_the_run_pauses_and_each_call_has_its_own_question():
    agent, paid = payer([[pay(1), pay(2), pay(3)], "ok"], "once")
    run = agent.run("Go.")
    first, second, _ = run.questions
    with pytest.raises(ConflictError, match="is paused"):
        _ = run.output
    assert (paid, history_problem(agent.messages)) == ([], None)
    with pytest.raises(AnswerError):
        agent.resume(run.id, {first.id: "yes"})
    run = agent.resume(run.id, {first.id: Decision(True, permanent=True), second.id: False})
    assert (run.output, paid, roles(agent.messages).count("tool")) == ("ok", [1, 3], 3)


def test_a_run_made_during_a_pause_is_kept():
    agent, _ = payer([pay(1), "Meanwhile.", "Paid."])
    run = agent.run("Pay.")
    agent.workspace["note"] = "kept"
    agent.run("Hello?")
    agent.resume(run.id, {run.questions[0].id: True})
    assert [m.text for m in agent.messages] == ["Pay.", "", "paid", "Paid.", "Hello?", "Meanwhile."]
    assert (agent.workspace, agent.usage) == ({"note": "kept", "total": 1}, Usage(3, 3))


def test_another_agent_goes_on_with_history_workspace_and_usage():
    with open_store("runs.db") as store:
        agent, _ = payer(["Hello.", pay(5)], store=store, workspace={"total": 10})
        agent.run("Hi.")
        run = agent.run("Pay.")
    with open_store("runs.db") as store:
        agent, paid = payer(["Paid."], store=store)
        agent.resume(run.id, {run.questions[0].id: True}, by="ada")
        assert (paid, agent.workspace, agent.usage, len(agent.messages)) == (
            [5],
            {"total": 15},
            Usage(3, 3),
            6,
        )
        agent, _ = payer(["Yes."], store=store)
        later = agent.run("Did you?", after=run.id)
        assert (later.parent.id, agent.workspace, agent.usage, len(agent.messages)) == (
            run.id,
            {"total": 15},
            Usage(4, 4),
            8,
        )


def test_a_stored_conversation_grows_linearly():
    def size(turns):
        with open_store(f"{turns}.db") as store:
            after = None
            for turn in range(turns):
                agent = agent_for([call("add", a=1, b=turn), "y" * 1000], store=store)
                after = agent.run("x" * 1000, after=after).id
            assert (
                len(store.load(after).steps[0].effects[0].arguments["request"]["messages"])
                == 4 * turns - 3
            )
            return sum(len(line) for run in store.runs() for line in store.backend.read(run.id))

    assert size(30) < 3.2 * size(10)


def test_a_runs_overrides_are_remembered_or_asked_for():
    with open_store("runs.db") as store:
        agent = agent_for([call("wire"), "{}"], store=store)
        wire = tool(lambda: "sent", name="wire", requires_approval="always")
        run = agent.run("Go.", tools=wire, response_format="json")
        yes = {run.questions[0].id: True}
        with pytest.raises(DriftError, match=r"the tool wire is gone.*response_format"):
            agent_for([], store=store).resume(run.id, yes)
        assert (agent.resume(run.id, yes).output, results(agent)) == ({}, ["sent"])


@pytest.mark.parametrize("at", [2, 4, 5, 6])
def test_a_fork_on_another_model_inherits_no_approval(at):
    with open_store() as store:
        agent, _ = payer(
            [pay(1), pay(2), "ok"],
            "once",
            store=store,
            approver=lambda *_: Decision(True, permanent=True),
        )
        run = agent.run("Go.")
        other, paid = payer([pay(3)], "once", store=store)
        assert (other.fork(run.id, at=at).status, paid) == ("paused", [])


PROGRAM = """
from agentgraph import Agent, tool
from agentgraph.testing import ScriptedModel, call

@tool(requires_approval="once")
def pay(amount: float, note: str): return "paid"

calls = [call("pay", amount=n, note="\\x9b2J") for n in range(4)]
run = Agent(ScriptedModel([calls, "ok"]), tools=pay, display="off").run("Go.")
print(run.status, [m.text for m in run.state.messages if m.role == "tool"])
"""


@pytest.mark.parametrize(
    ("typed", "ending"),
    [
        (
            "\nwhat\ny\nn\ntoo much\nA\n",
            "done ['paid', 'The user denied this call. Reason: too much', 'paid', 'paid']",
        ),
        ("no, thanks\n" * 4, "Reason: thanks']"),
        ("\x04" * 4, "paused []"),
    ],
)
def test_the_default_approver_asks_in_a_real_terminal(typed, ending):
    pty = pytest.importorskip("pty")
    Path("program.py").write_text(PROGRAM)
    ours, theirs = pty.openpty()
    os.write(ours, typed.encode())
    done = subprocess.run(
        [sys.executable, "program.py"], stdin=theirs, capture_output=True, text=True, timeout=120
    )
    os.close(ours)
    os.close(theirs)
    assert done.stdout.strip().endswith(ending)
    assert (
        'pay with:\n{\n  "amount": 0.0,\n  "note": "\\x9b2J"\n}\nApprove? [y]es, [n]o, [a]lways'
        in done.stderr
    )


def test_two_paused_runs_both_end_up_in_the_history_and_the_workspace():
    @tool(requires_approval="always")
    def thank(workspace: Workspace, name: str):
        workspace.setdefault("thanked", []).append(name)
        workspace[name] = True
        return f"thanked {name}"

    agent = agent_for([call("thank", name="ada"), call("thank", name="bob"), "One.", "Two."], thank)
    for run in [agent.run("Thank."), agent.run("Thank.")]:
        agent.resume(run.id, {run.questions[0].id: True})
    assert (results(agent), len(agent.messages)) == (["thanked ada", "thanked bob"], 8)
    assert agent.workspace == {"thanked": ["ada", "bob"], "ada": True, "bob": True}
