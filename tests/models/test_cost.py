"""What a run costs, and `Limits(run_cost=)`."""

from decimal import Decimal

import pytest

from agentgraph import (
    Agent,
    GraphError,
    Limits,
    ModelError,
    TokenLimitError,
    Usage,
    open_store,
    tool,
)
from agentgraph.agent import ask_model
from agentgraph.journal.usage import dollars
from agentgraph.models import Anthropic, Fallback, Gemini, Message, OpenAIChat, Price, Reply
from agentgraph.testing import ScriptedModel, call
from tests.kit import only
from tests.loopback import completion
from tests.models.asking import ask, chat

CENT = {"usage": Usage(4000, 1000), "price": Price(input=1, output=6)}


def ping() -> str:
    """Ping."""
    return "pong"


def agent_on(model, *tools, **options):
    return Agent(model, "Help.", [ping, *tools], **{"display": "off"} | options)


def helper_on(model, *tools, **options):
    return agent_on(model, *tools, name="helper", **options)


def test_a_price_of_your_own_covers_the_cache():
    usage = Usage(1_000_000, 100_000, cached_input_tokens=500_000, cache_write_tokens=200_000)
    assert Price(3, 15, cached_input=0.3, cache_write="3.75").cost(usage) == Decimal("3.3")
    assert Price(3, 15).cost(usage) == Decimal("4.5")


@pytest.mark.parametrize("bad", [-1, float("nan"), "$3", None, True])
def test_bad_amounts_are_refused(bad):
    with pytest.raises(ModelError, match="Price"):
        Price(bad, 1)
    with pytest.raises(GraphError, match="run_cost"):
        Limits(run_cost=bad or 0)


@pytest.mark.parametrize(
    ("name", "is_listed"),
    [("gpt-4.1-mini", True), ("claude-haiku-4-5", True)]
    + [(name, False) for name in ("m", "gpt-oss-20b", "gemma-3", "deepseek-chat", "mistral-small")],
)
def test_on_an_unknown_server_only_a_closed_model_has_its_makers_price(server, name, is_listed):
    server.then = completion("ok")
    assert (ask(chat(server, name)).cost is not None) == is_listed


def test_listed_prices_are_found_with_no_request_or_key():
    models = OpenAIChat(), Anthropic("claude-haiku-4-5"), Gemini("gemini-2.5-flash")
    assert [model.price.provider for model in models] == ["openai", "anthropic", "google"]
    assert Gemini("gemma-3").price is None  # listed, but with no price


def test_names_as_providers_list_them_have_prices():
    mantle = "https://bedrock-mantle.us-east-1.api.aws/anthropic"
    assert Anthropic("anthropic.claude-opus-4-7", base_url=mantle).price.provider == "aws"
    for path in (
        "models",
        "publishers/google/models",
        "projects/p/locations/l/publishers/g/models",
    ):
        assert Gemini(f"{path}/gemini-2.5-flash").price == Gemini("gemini-2.5-flash").price


def test_sub_agents_count_and_a_stored_run_keeps_its_cost(tmp_path):
    small = ScriptedModel([call("ping"), "pong"], **CENT)
    small.name = "small"
    lead = ScriptedModel(
        [call("helper", query="Ping."), "Done."], usage=Usage(100), price=Price(10, 0)
    )
    run = agent_on(lead, helper_on(small), store=open_store(tmp_path / "runs.db")).run("Go.")
    for each in (run, open_store(tmp_path / "runs.db").load(run.id)):
        assert each.cost == Decimal("0.022") == sum(step.cost for step in each.steps)
        assert each.usage_by_model == {"scripted": Usage(200), "small": Usage(8000, 2000)}


def test_one_unknown_price_makes_the_cost_unknown(capsys):
    lead = ScriptedModel([call("helper", query="Ping."), "Done."], **CENT)
    run = agent_on(lead, helper_on(ScriptedModel("pong", usage=Usage(1))), display="detailed").run(
        "Go."
    )
    assert run.cost is None and capsys.readouterr().err == ""


def test_a_reply_without_counts_is_not_free(server):
    server.then = completion("ok", usage=(0, 0))
    assert agent_on(chat(server, "gpt-4.1-mini")).run("Go.").cost is None
    with pytest.raises(TokenLimitError, match="no usable token counts"):
        agent_on(chat(server, "gpt-4.1-mini"), limits=Limits(run_cost=1)).run("Go.")


def test_an_answer_that_was_cut_off_is_paid_for():
    cut_off = Reply(Message("assistant", "It"), CENT["usage"], "length")
    with pytest.raises(ModelError) as caught:
        agent_on(ScriptedModel([cut_off], **CENT)).run("Go.")
    assert (caught.value.run.cost, list(caught.value.run.usage_by_model)) == (
        Decimal("0.01"),
        ["scripted"],
    )


def test_the_display_ends_with_the_cost(capsys):
    agent_on(ScriptedModel([call("ping"), "Done."], **CENT), display="detailed").run("Go.")
    assert capsys.readouterr() == ("[Call] ping({})\n[Result] pong\nDone.\n", "[Cost] $0.020\n")


def test_only_nothing_is_shown_as_nothing():
    costs = [None, *map(Decimal, ("0", "0.0000012", "0.257", "1234.5"))]
    assert list(map(dollars, costs)) == [
        "cost unknown",
        "$0.00",
        "$0.0000012",
        "$0.26",
        "$1,234.50",
    ]


def test_no_call_begins_past_the_ceiling_and_a_higher_one_recovers_the_run():
    model, store = ScriptedModel([*[call("ping")] * 4, "Done."], **CENT), open_store()
    with pytest.raises(TokenLimitError, match=r"cost \$0.030.*run_cost=0.03") as caught:
        agent_on(model, limits=Limits(run_cost=0.03), store=store).run("Go.")
    assert len(model.requests) == 3
    run = agent_on(model, limits=Limits(run_cost=1), store=store).recover(caught.value.run.id)
    assert (run.output, run.cost) == ("Done.", Decimal("0.05"))


peek = tool(ping, name="peek", read_only=True)


@pytest.mark.parametrize(("own", "calls"), [(None, 4), (1, 4)])
def test_a_sub_agent_keeps_to_its_callers_ceiling(own, calls):
    small = ScriptedModel(lambda _: call("peek"), **CENT)
    lead = ScriptedModel(lambda _: call("helper", query="Ping."), **CENT)
    helper = helper_on(small, peek, limits=Limits(run_cost=own))
    with pytest.raises(TokenLimitError, match=r"lead has cost \$0.050.*run_cost=0.05\. Raise"):
        agent_on(lead, helper, name="lead", limits=Limits(run_cost=0.05)).run("Go.")
    assert len(small.requests) == calls


@pytest.mark.parametrize("way", ["tool", "graph", "own run"])
@pytest.mark.parametrize(
    ("limits", "told"),
    [
        (Limits(run_cost=0.02), "helper has cost $0.020, and its ceiling is run_cost=0.02. Raise"),
        (
            Limits(run_tokens=9000),
            "helper has used 10000 tokens, and its ceiling is run_tokens=9000. Raise",
        ),
    ],
)
def test_a_sub_agents_own_ceiling_stops_the_run(way, limits, told):
    small = ScriptedModel(lambda _: call("peek"), **CENT)
    helper = helper_on(small, peek, limits=limits)

    async def in_a_graph(state, ctx):
        await helper.call(ctx, "help", "Ping.")

    async def on_its_own() -> None:
        await helper_on(small, peek, limits=limits).arun("Ping.")

    below, asked = {
        "tool": (helper, call("helper", query="Ping.")),
        "graph": (only(in_a_graph, name="loop"), call("loop")),
        "own run": (tool(on_its_own, read_only=True), call("on_its_own")),
    }[way]
    lead = ScriptedModel([asked, asked, "Done."], **CENT)
    with pytest.raises(TokenLimitError) as raised:
        agent_on(lead, below, limits=Limits(run_cost=1)).run("Go.")
    assert (told in str(raised.value), len(small.requests)) == (True, 2)


def test_a_ceiling_without_a_price_is_an_error_before_any_run(server):
    unknown, priced, store = chat(server, "private"), ScriptedModel(**CENT), open_store()
    options = {"limits": Limits(run_cost=1), "store": store}
    for agent in (
        agent_on(unknown, **options),
        agent_on(Fallback(priced, unknown), **options),
        agent_on(priced, handoffs=[agent_on(unknown, name="other")], **options),
        agent_on(priced, helper_on(unknown), **options),
        agent_on(priced, helper_on(unknown, limits=Limits(run_cost=1)), store=store),
    ):
        with pytest.raises(GraphError, match=r"price of private.*Price\("):
            agent.run("Go.")
    assert (server.requests, priced.requests, store.runs()) == ([], [], [])


def asking_for_ever(model, way):
    async def ask_on(state, ctx):
        for key in "abcdefgh":
            if way == "ask_model":
                await ask_model(ctx, key, model, "Ping.")
            else:
                await helper_on(model).call(ctx, key, "Ping.")

    return only(ask_on, name="loop")


@pytest.mark.parametrize("way", ["ask_model", "agent.call"])
def test_a_ceiling_holds_inside_a_graph_that_is_a_tool(server, way):
    small = ScriptedModel(lambda _: "pong", **CENT)
    for model, problem in ((small, "ceiling"), (chat(server, "private"), "price of private")):
        lead = ScriptedModel([call("loop")], **CENT)
        with pytest.raises(TokenLimitError, match=problem):
            agent_on(lead, asking_for_ever(model, way), limits=Limits(run_cost=0.03)).run("Go.")
    assert len(small.requests) == 2
    assert server.requests == []
