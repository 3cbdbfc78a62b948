"""The engine under `explore`, and `explore` under a broken engine."""

import pytest

from agentgraph import Agent, Deps, tool
from agentgraph.agent import model_call
from agentgraph.engine import drift, waits
from agentgraph.journal import rules
from agentgraph.models import Message, Reply, ToolCall
from agentgraph.testing import Counterexample, ScriptedModel, call, explore
from tests.engine.random_graphs import Ledger, options_for, random_steps
from tests.kit import Box, only


@pytest.mark.parametrize("seed", range(24))
def test_a_random_graph_keeps_the_rules(seed):
    assert explore(
        **options_for(random_steps(seed)), faults=1 + (seed % 6 == 0), max_seconds=600
    ).complete


def outcomes(options, **more):
    """All that an invariant could tell of how runs and the outside stood."""
    seen = set()

    def note(run, ledger):
        doubts = sorted(effect.key for effect in run.in_doubt)
        seen.add(str((run.status, run.path, doubts, sorted(ledger.done.items()), ledger.looks)))

    report = explore(**options | {"invariant": note}, max_seconds=600, **more)
    return seen, report.trials


def pay(ledger: Deps[Ledger]) -> str:
    return ledger.act("pay")


def payer(**options):
    return Agent(
        ScriptedModel(), tools=tool(pay, **options), deps=Ledger, max_iterations=1, name="payer"
    )


async def works_outside_effects_beside_an_agent(state, ctx):
    async def beside():
        ctx.deps.look()
        await ctx.effect("note", ctx.deps.act, "note")

    ctx.deps.look()
    await ctx.gather(payer(idempotent=True).call(ctx, "payer", "Pay.", max_iterations=2), beside())


def once(request):
    return call("pay") if request.messages[-1].role == "user" else "Done."


AGENTS = [
    {
        "subject": payer(**options),
        "given": "Pay.",
        "make_deps": Ledger,
        "replies": ["No.", call("pay")],
    }
    for options in ({}, {"idempotent": True}, {"requires_approval": "always"})
] + [
    {
        "subject": only(works_outside_effects_beside_an_agent, deps=Ledger),
        "given": Box(),
        "make_deps": Ledger,
        "replies": [once],
    }
]


@pytest.mark.parametrize(
    ("options", "faults"),
    [
        *((options_for(random_steps(seed, 2)), 1 + (seed % 4 == 0)) for seed in range(100, 112)),
        *zip(AGENTS, [2, 2, 1, 1], strict=True),
    ],
)
def test_skipping_crashes_loses_no_outcome(options, faults):
    (few, fewer), (every, more) = (
        outcomes(options, faults=faults),
        outcomes(options, faults=faults, reduce=False),
    )
    assert few == every
    assert fewer < more


@pytest.mark.parametrize(
    ("story", "steps"),
    [
        ("already ran with other arguments", [("fresh arguments", "fail")]),
        ("may or may not have taken place", [("effect", "retry")]),
        ("may or may not have taken place in an earlier visit", [("effect", "loop")]),
        ("already ran in an earlier visit", [(("in turn", ["effect", "read"]), "loop")]),
        ("is new, and the node has passed over", [("changing key", "fail")]),
    ],
)
def test_breaking_one_of_the_first_three_rules_is_noticed(story, steps, monkeypatch):
    def careless(*arguments):
        verdict, found = rules.decide(*arguments)
        is_skipped = verdict == "ask" and found and found[0].partition(" ctx.")[0] == story
        return ("run", None) if is_skipped else (verdict, found)

    assert explore(**options_for(steps), faults=1).complete
    monkeypatch.setattr(waits, "decide", careless)
    with pytest.raises(Counterexample, match="repeated"):
        explore(**options_for(steps), faults=1)


def test_breaking_the_fourth_rule_is_noticed(monkeypatch):
    monkeypatch.setattr(drift, "_is_renamed", lambda *_: True)
    with pytest.raises(Counterexample, match="another graph"):
        explore(**options_for([("ask", "fail")]))


def test_breaking_the_fifth_rule_is_noticed(monkeypatch):
    cut_off = Reply(Message("assistant", tool_calls=(ToolCall("1", "pay"),)), finish="length")
    options = AGENTS[0] | {"replies": [cut_off], "invariant": lambda run, ledger: not ledger.done}
    assert explore(**options).complete
    monkeypatch.setattr(model_call, "_CUT_OFF", ())
    with pytest.raises(Counterexample):
        explore(**options)


def test_a_branch_that_fails_before_another_comes_to_its_answer_is_no_change_of_code():
    steps = [(("limited", ["effect", "ask"]), "skip")]
    assert explore(
        **options_for(steps), sometimes=lambda run, _: run.steps and run.steps[0].error
    ).complete
