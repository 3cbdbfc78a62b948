"""For each example of the gallery, the arguments of `explore`."""

import json
from pathlib import Path

from agentgraph.graphs import (
    calculator,
    curve_fit,
    files,
    guardrail,
    map_reduce,
    memory,
    notebook,
    order,
    plan_execute,
    quadratic,
    reflection,
    refund,
    supervisor,
    support,
    untrusted,
)
from agentgraph.testing import ScriptedModel, call


class Ledger(list):
    """Stands in for the services of the examples that have any."""

    user = "ada"

    def record(self, what: str) -> None:
        self.append(what)

    def refund(self, *details) -> str:
        self.append("refunded")
        return "receipt"


def each_once(run, ledger):
    assert len(ledger) == len(set(ledger))
    assert not (run.status == "done" and run.in_doubt and not hasattr(run, "output"))


def settled(run, ledger):
    assert len(ledger) <= 2
    assert run.status != "done" or len(ledger) == 2


def an_agent(agent, *calls, **options):
    return {
        "subject": agent,
        "given": "Go.",
        "replies": ["Done.", *calls],
        "max_iterations": 2,
        **options,
    }


def on_a_model(graph, state, **replies):
    return {"subject": graph, "given": state, "make_deps": ScriptedModel, "replies": replies}


def plan(*needs):
    return json.dumps(
        {"tasks": [{"number": n, "instruction": "Go.", "needs": x} for n, x in enumerate(needs, 1)]}
    )


def until_paid(request):
    """A model that asks for a refund once, whatever comes of that."""
    asked = [c.name for message in request.messages for c in message.tool_calls]
    lines = [call("transfer_to_billing"), call("refund", order=17, amount=240), "Done."]
    return lines[len(asked)]


def gallery():
    """It writes files, so call it in a scratch folder."""
    Path("notes").mkdir(exist_ok=True)
    Path("notes/a.txt").write_text("A note.")
    Path("notes/empty.txt").touch()
    verdicts = [json.dumps({"critique": "Hm.", "good_enough": good}) for good in (True, False)]
    workers = [json.dumps({"worker": w, "task": "Go."}) for w in ("nobody", "clerk", "accountant")]
    return {
        "refund": {
            "subject": refund.graph,
            "given": refund.Ticket(amount=250),
            "make_deps": Ledger,
            "invariant": each_once,
        },
        "order": {
            "subject": order.graph,
            "given": order.Order(cents=5),
            "make_deps": Ledger,
            "invariant": settled,
            "events": {"news": [order.Shipped(tracking="1Z"), order.Cancelled(reason="Gone.")]},
        },
        "support": {
            "subject": support.agent,
            "given": "Refund.",
            "make_deps": Ledger,
            "invariant": each_once,
            "replies": [until_paid],
        },
        "calculator": an_agent(calculator.agent, call("add", a=1, b=2)),
        "notebook": an_agent(
            notebook.agent, call("write_note", title="a", text="b"), call("list_notes")
        ),
        "files": an_agent(files.agent, call("write_file", path="a.txt", text="a")),
        "memory": an_agent(
            memory.agent, call("forget_note", topic="a"), make_deps=lambda: memory.Notes("ada")
        ),
        "untrusted": an_agent(
            untrusted.agent, call("read_page", address="a"), call("send_mail", to="a", text="b")
        ),
        "curve_fit": an_agent(curve_fit.agent, call("fit_curves")),
        "quadratic": an_agent(
            quadratic.agent,
            replies={
                "thought": ["Hm."],
                "action": [call("finalAnswer"), call("solveQuadraticEquation", a=1, b=2, c=-3)],
                "answer": ["-3"],
            },
        ),
        "reflection": on_a_model(
            reflection.graph,
            reflection.Writing(task="Go.", max_revisions=1),
            draft=["A."],
            review=verdicts,
            revision=["B."],
        ),
        "plan_execute": on_a_model(
            plan_execute.graph,
            plan_execute.Project(goal="Go."),
            plan=[plan([], [])],
            model=["Went."],
            answer=["Done."],
        ),
        "map_reduce": on_a_model(
            map_reduce.graph,
            map_reduce.Survey(question="Hm?", folder="notes"),
            note=["A."],
            **{"merge 0": ["Done."]},
        ),
        "supervisor": on_a_model(
            supervisor.graph,
            supervisor.Job(request="Go.", max_turns=1),
            assign=workers,
            model=["Went."],
            answer=["Done."],
        ),
        "guardrail": on_a_model(
            guardrail.graph,
            guardrail.Exchange(question="Hm?"),
            topic=[json.dumps({"is_about_furniture_or_lamps": fine}) for fine in (True, False)],
            model=["Dust it.", "4111 1111 1111 1111"],
        )
        | {"invariant": lambda run, model: "4111" not in (run.state.answer or "")},
    }
