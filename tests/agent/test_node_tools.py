"""Tools that run as nodes, are final, run side by side or only read; prompts; and what a run counts."""

import asyncio
import os
import threading
from decimal import Decimal
from typing import Literal

import pytest
from pydantic import BaseModel, Field
from tenacity import Retrying, stop_after_attempt

from agentgraph import (
    END,
    Agent,
    Context,
    Deps,
    FatalError,
    Graph,
    GraphError,
    Limits,
    Middleware,
    ReActAgent,
    State,
    TokenLimitError,
    Usage,
    Workspace,
    open_store,
    tool,
)
from agentgraph.agent import AgentState, ask_model, general, observe
from agentgraph.models import Message, Price, Request
from agentgraph.testing import ScriptedModel, agent_state, call, run_hook, run_node


def agent_for(script, *tools, cls=Agent, prompt="", **options):
    model = script if isinstance(script, ScriptedModel) else ScriptedModel(script)
    options = {"display": "off", "approver": None, "store": open_store()} | options
    return cls(model, prompt, tools, **options)


def results(run):
    return [message.text for message in run.state.messages if message.role == "tool"]


class Bank:
    def __init__(self):
        self.paid = []

    def pay(self, amount: int) -> str:
        self.paid.append(amount)
        return f"r{len(self.paid)}"


class Box(State):
    text: str = ""


@tool(as_node=True)
async def pay(ctx: Context[Bank], workspace: Workspace, amount: int) -> str:
    """Pay, and then ask whether to send a receipt."""
    workspace["receipt"] = receipt = await ctx.effect("pay", ctx.deps.pay, amount)
    ctx.emit("paid")
    return f"{receipt} {await ctx.ask('send', 'Send a receipt?', answer=bool)}"


def test_a_node_tool_pauses_and_goes_on_elsewhere_with_its_own_keys(store):
    bank, heard = Bank(), []
    script = [[call("pay", amount=1), call("pay", amount=2)]]
    run = agent_for(script, pay, deps=Bank, store=store).run(
        "Go.", deps=bank, on_event=heard.append
    )
    assert "paid" in [getattr(event, "data", None) for event in heard]
    for answer in (True, False):
        agent = agent_for(["Done."], pay, deps=Bank, store=store)
        run = agent.resume(run.id, {run.questions[0].id: answer}, deps=bank)
    assert (results(run), bank.paid) == (["r1 True", "r2 False"], [1, 2])
    assert run.state.workspace == {"receipt": "r2"}
    assert agent.replay(run).output == "Done."
    assert pay.spec.parameters["required"] == ["amount"]


def test_a_finished_node_tool_keeps_its_result_when_its_round_is_given_up():
    script = [[call("pay", amount=1), call("pay", amount=2)], "Ok."]
    agent = agent_for(script, pay, deps=Bank).bind(Bank())
    run = agent.run("Go.", thread="t")
    agent.resume(run.id, {run.questions[0].id: True})
    later = agent.run("Stop.", thread="t", if_busy="interrupt")
    assert results(later)[0] == "r1 True" and "Do not repeat" in results(later)[1]


def test_a_node_tool_that_paid_and_then_raised_does_not_pay_again_unasked():
    @tool(as_node=True)
    async def buy(ctx: Context[Bank]) -> str:
        await ctx.effect("pay", ctx.deps.pay, 5)
        raise ValueError("No stock.")

    bank = Bank()
    run = agent_for([call("buy"), call("buy")], buy, deps=Bank).run("Go.", deps=bank)
    assert (run.status, bank.paid) == ("paused", [5])
    assert "already made these calls" in results(run)[0]


def test_a_node_tool_retries_waits_and_keeps_a_random_default():
    bank, seen = Bank(), []

    @tool(as_node=True, retry=Retrying(stop=stop_after_attempt(2)))
    async def order(
        ctx: Context[Bank], id: str = Field(default_factory=lambda: os.urandom(4).hex())
    ):
        seen.append(id)
        await ctx.effect("pay", ctx.deps.pay, 5)
        if len(seen) == 1:
            raise ValueError
        return await ctx.receive("shipped", str)

    agent = agent_for([call("order"), "Done."], order, deps=Bank).bind(bank)
    run = agent.send(agent.run("Go.").id, "shipped", "1Z")
    assert (results(run), bank.paid, len(seen), len(set(seen))) == (["1Z"], [5], 3, 1)


def test_a_node_tools_agent_takes_the_model_above():
    @tool(as_node=True)
    async def research(ctx: Context[None]) -> str:
        return await Agent("auto").call(ctx, "below", "Go.")

    assert results(agent_for([call("research"), "Found.", "Done."], research).run("Go.")) == [
        "Found."
    ]


def test_a_node_tool_is_tested_alone():
    space = Workspace()
    assert run_hook(pay, space, 5, effects={"pay": "r9"}, answers={"send": True}) == "r9 True"


async def with_ctx(ctx: Context[Bank]) -> None: ...


def sync_with_ctx(ctx: Context[None]) -> None: ...


@pytest.mark.parametrize(
    ("build", "problem"),
    [
        (lambda: tool(with_ctx), r"Deps\[\.\.\.\].*as_node=True"),
        (lambda: tool(sync_with_ctx, as_node=True), "async def"),
        (lambda: tool(results, as_node=True), "takes ctx"),
        (lambda: tool(with_ctx, as_node=True, idempotent=True), "only its effects"),
        (lambda: tool(results, parallel=True), "cannot be parallel"),
        (lambda: Agent("auto", tools=[pay]), "needs deps of type Bank"),
        (lambda: Agent("auto", results), "second argument"),
    ],
)
def test_mistakes_are_refused_when_built(build, problem):
    with pytest.raises(GraphError, match=problem):
        build()


def writers(bank):
    async def paying(box: Box, ctx: Context[None]) -> None:
        await ctx.effect("pay", bank.pay, 5)

    async def as_node(ctx: Context[None]) -> None:
        await ctx.effect("pay", bank.pay, 5)

    graph = Graph(Box, {paying: END})
    guarded = tool(bank.pay, requires_approval="always")
    return {
        "graph": (graph, {}, {}),
        "node": (as_node, {"as_node": True}, {}),
        "agent": (
            agent_for([call("pay", amount=5), "Refused: read_only."], guarded),
            {},
            {"query": ""},
        ),
        "own run": (lambda: graph.run(Box()).status, {}, {}),
    }


@pytest.mark.parametrize("kind", ["graph", "node", "agent", "own run"])
def test_read_only_is_enforced_but_not_on_the_rules_from_above(kind, caplog):
    bank, audit = Bank(), Bank()

    class Audit(Middleware):
        async def after_model(self, message, ctx):
            await ctx.effect("audit", audit.pay, 0)
            return message

    fn, options, arguments = writers(bank)[kind]
    look = tool(fn, name="look", read_only=True, **options)
    script = [call("look", **arguments), call("pay", amount=7), "Done."]
    run = agent_for(script, look, bank.pay, middleware=[Audit()]).run("Go.")
    assert (run.status, bank.paid) == ("done", [7])
    assert "read_only" in results(run)[0] and "take the mark off look" in caplog.text
    assert len(audit.paid) == (5 if kind == "agent" else 3)


def test_parallel_sub_agents_overlap_and_are_approved_together():
    bank, barrier = Bank(), asyncio.Barrier(2)

    async def reply(request):
        if request.messages[-1].role == "tool":
            return request.messages[0].text
        await asyncio.wait_for(barrier.wait(), 10)
        return call("pay", amount=int(request.messages[0].text))

    clerk = agent_for(
        ScriptedModel(reply), tool(bank.pay, requires_approval="always"), name="clerk"
    )
    script = [[call("clerk", query="1"), call("clerk", query="2")], "Done."]
    agent = agent_for(script, tool(clerk, parallel=True))
    run = agent.run("Go.")
    run = agent.resume(run.id, {question.id: True for question in run.questions})
    assert (results(run), sorted(bank.paid)) == (["1", "2"], [1, 2])


@tool(final=True, read_only=True)
def submit(patch: str) -> str:
    if not patch:
        raise ValueError("It is empty.")
    return patch


def called(agent):
    async def delegate(box: Box, ctx: Context[None]) -> None:
        box.text = await agent.call(ctx, "k", "Go.")

    return Graph(Box, {delegate: END}).run(Box()).state.text


@pytest.mark.parametrize("answer", [lambda agent: agent.run("Go.").output, called])
@pytest.mark.parametrize("cls", [Agent, ReActAgent])
def test_a_final_tools_result_is_the_answer_even_at_the_limit(cls, answer):
    script = [["Chatter.", call("submit", patch="")], call("submit", patch="the patch")]
    script = script if cls is Agent else ["Plan.", script[0], "Plan.", script[1]]
    assert answer(agent_for(script, submit, cls=cls, max_iterations=2)) == "the patch"


def test_a_final_answer_is_streamed_parsed_and_kept_in_the_thread():
    class Total(BaseModel):
        cents: int

    total, heard = tool(lambda: Total(cents=5), name="total", final=True), []
    agent = agent_for([call("total"), "Welcome."], total)
    run = agent.run("Go.", thread="t", response_format=Total, on_event=heard.append)
    assert run.output == Total(cents=5)
    assert "answer" in [getattr(getattr(event, "data", None), "kind", "") for event in heard]
    assert agent.run("Thanks.", thread="t").output == "Welcome."
    assert [m.role for m in agent.history("t")][2:5] == ["tool", "assistant", "user"]


def test_a_final_tool_runs_only_once_the_rest_of_its_round_has_succeeded():
    bank = Bank()
    script = [[call("submit", patch="All paid."), call("pay", amount=5)], "It was denied."]
    pay = tool(bank.pay, requires_approval="always")
    run = agent_for(script, submit, pay, approver=lambda *_: False).run("Go.")
    assert run.output == "It was denied." and "did not run" in results(run)[0]
    assert agent_for(script, submit, bank.pay).run("Go.").output == "All paid."


def test_an_error_or_a_result_in_another_format_is_never_the_answer():
    class Trim(Middleware):
        async def after_tool(self, use, result, ctx):
            return Message("tool", result.text[:20])

    script = [call("submit", patch=""), "It failed."]
    assert agent_for(script, submit, middleware=[Trim()]).run("Go.").output == "It failed."
    with pytest.raises(FatalError, match="final tool submit does not fit"):
        agent_for([call("submit", patch="text")], submit).run("Go.", response_format=list[int])


def test_a_critic_can_send_a_final_answer_back():
    def critic(state: AgentState) -> Literal["good", "redo"]:
        if state.answer == "good":
            return "good"
        state.messages.append(Message("user", "Again."))
        return "redo"

    table = Agent("auto").graph.table
    table[general.think]["answer"] = critic
    table[critic] = {"good": general.finalize, "redo": general.think}
    script = [call("submit", patch="bad"), call("submit", patch="good")]
    assert agent_for(script, submit, table=table).run("Go.").output == "good"


@pytest.mark.parametrize("place", ["after finalize", "before finalize", "in mid-round"])
def test_a_nodes_answer_is_the_output(place):
    def settle(state: AgentState) -> None:
        state.answer = "the patch"

    table = Agent("auto").graph.table
    if place == "after finalize":
        table[general.finalize], table[settle] = settle, END
    elif place == "before finalize":
        table[general.think]["answer"], table[settle] = settle, general.finalize
    else:
        table[observe]["continue"], table[settle] = settle, general.finalize
    model = ScriptedModel(
        lambda _: ["Chatter.", *[call("results", run=0)] * (place == "in mid-round")]
    )
    agent = agent_for(model, results, table=table)
    assert [agent.run("Go.").output, agent.run("More.").output, called(agent)] == ["the patch"] * 3


def test_an_answer_from_before_the_last_snapshot_is_still_the_output():
    def polish(state: AgentState) -> Literal["again", "done"]:
        state.workspace["rounds"] = state.workspace.get("rounds", 0) + 1
        return "again" if state.workspace["rounds"] < 40 else "done"

    async def sign_off(state: AgentState, ctx: Context) -> None:
        await ctx.ask("fine", "Fine?", answer=bool)

    table = Agent("auto").graph.table
    table[general.finalize], table[polish] = polish, {"again": polish, "done": sign_off}
    table[sign_off] = END
    agent = agent_for(["Hello."], results, table=table)
    run = agent.run("Go.")
    run = agent.resume(run, {run.questions[0].id: True})

    assert run.recent.skipped
    assert run.output == "Hello."


def priced(script, tokens):
    return ScriptedModel(script, usage=Usage(tokens, 0), price=Price(1, 1))


def spenders(inner):
    async def by_agent() -> str:
        return (await Agent(inner, display="off").arun("Go.")).output

    def in_a_thread() -> str:
        return Agent(inner, display="off").run("Go.").output

    async def directly() -> str:
        return (await inner.generate(Request([Message("user", "Go.")]))).message.text

    async def two_deep() -> str:
        return (await agent_for(priced([call("by_agent"), "Ok."], 0), by_agent).arun("Go.")).output

    async def failing() -> str:
        raise ValueError(await by_agent())

    return {fn.__name__: fn for fn in (by_agent, in_a_thread, directly, two_deep, failing)}


@pytest.mark.parametrize("kind", ["by_agent", "in_a_thread", "directly", "two_deep", "failing"])
def test_a_model_called_inside_a_plain_tool_counts_once(kind, store):
    spend = tool(spenders(priced(lambda _: "Hm.", 10**6))[kind], name="spend", idempotent=True)
    agent = agent_for(priced([call("spend"), call("spend"), "Done."], 10), spend, store=store)
    run = agent.load(agent.run("Go.").id)
    assert run.usage.total_tokens == 2_000_030 == sum(step.usage.total_tokens for step in run.steps)
    assert kind == "two_deep" or run.cost == Decimal("2.00003")


def test_the_ceiling_stops_an_agent_in_the_middle_of_a_plain_tool():
    inner = priced(lambda _: "Hm.", 10**6)

    async def spend() -> None:
        for _ in range(5):
            await Agent(inner, display="off").arun("Go.")

    with pytest.raises(TokenLimitError) as caught:
        agent_for(priced([call("spend")], 10), spend, limits=Limits(run_cost=1.5)).run("Go.")
    assert (len(inner.requests), caught.value.run.cost) == (2, Decimal("2.00001"))


def test_a_graph_counts_its_nodes_own_runs_and_each_effect_once():
    model = priced(lambda _: "Hm.", 100)

    async def work(box: Box, ctx: Context[None]) -> None:
        await Agent(model, display="off").arun("Go.")
        await ctx.effect(
            "direct", model.generate, Request([Message("user", "Go.")]), read_only=True
        )
        await ask_model(ctx, "asked", model, [Message("user", "Go.")])

    assert Graph(Box, {work: END}).run(Box()).usage.total_tokens == 300


def test_a_prompt_reads_through_ctx_and_replays_what_it_read():
    facts = ["tea"]

    def read() -> str:
        return facts[0]

    async def prompt(ctx) -> str:
        return f"{ctx.tags['user']} likes {await ctx.effect('facts', read, read_only=True)}."

    for cls, script in [(Agent, ["Hi."]), (ReActAgent, ["Plan.", call("finalAnswer"), "Hi."])]:
        facts[0], agent = "tea", agent_for(script, cls=cls, prompt=prompt)
        run = agent.run("Hi.", tags={"user": "Ada"})
        assert all("Ada likes tea." in r.messages[0].text for r in agent.model.requests)
        facts[0] = "coffee"
        assert agent.replay(run).output == "Hi."


async def of_deps(user: str) -> str:
    return user


async def of_both(user: str, ctx: Context[str]) -> str:
    return user + ctx.deps[:0]


async def ctx_first(c: Context[str], user: str) -> str:
    return user


@pytest.mark.parametrize("prompt", [of_deps, of_both, ctx_first, lambda ctx: ctx, str])
def test_a_prompt_takes_the_deps_a_ctx_or_both(prompt):
    agent = agent_for(["Hi."], prompt=prompt, deps=str)
    agent.run("Hi.", deps="Ada")
    assert agent.model.requests[0].messages[0].text == "Ada"


@pytest.mark.parametrize("way", ["lead", "made deps", "hand-off", "sub-agent"])
def test_a_sync_prompt_runs_once_and_off_the_loop(way):
    threads = []

    def prompt(user):
        threads.append(threading.current_thread())
        return user

    agent = agent_for([call("results", run=0), "Hi."], results, prompt=prompt, deps=str, name="b")
    if way == "hand-off":
        agent = agent_for([call("transfer_to_b")], deps=str, handoffs=[agent])
    elif way == "sub-agent":
        agent = agent_for([call("b", query="Hi."), "Hi."], agent, deps=str)
    agent = agent.bind(make=lambda _: "Ada") if way == "made deps" else agent.bind("Ada")
    asyncio.run(agent.arun("Hi."))
    assert len(threads) == 1 and threads[0] is not threading.main_thread()


def test_a_model_for_one_run_holds_for_its_team_and_after_a_pause():
    other = ScriptedModel([call("pay", amount=1), call("transfer_to_b"), "Other."])
    guarded = tool(Bank().pay, requires_approval="always")
    agent = agent_for(["Own."], guarded, handoffs=[Agent("auto", name="b")])
    run = agent.run("Go.", model=other)
    assert agent.resume(run.id, {run.questions[0].id: True}).output == "Other."
    assert agent.run("Go.").output == "Own."


@pytest.mark.parametrize(
    "names", [("Refund agent", "Order agent"), ("退款", "订单"), ("a" * 70, "a" * 71)]
)
def test_an_agent_may_have_any_name(names):
    def pick(request):
        return (
            "Done." if request.messages[-1].role == "tool" else call(request.tools[1].name, **given)
        )

    team, given = [Agent(ScriptedModel(lambda _, n=n: n), name=n) for n in names], {}
    run = agent_for(ScriptedModel(pick), handoffs=team).run("Go.")
    assert (run.output, run.state.active) == (names[1], names[1])
    assert names[1][:12] in run.draw().dot
    given = {"query": "Go."}
    assert results(agent_for(ScriptedModel(pick), *team).run("Go.")) == [names[1]]


@pytest.mark.parametrize("has_secret", [False, True])
def test_the_mask_is_refused_only_once_something_was_masked(has_secret, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", key := "k3y-0123456789")
    written = []

    def read() -> str:
        return f'MASK = "[redacted]"; KEY = "{key if has_secret else ""}"'

    def write(text: str) -> None:
        written.append(text)

    script = [
        call("write", text="1 [redacted]"),
        call("read"),
        "Read.",
        call("write", text="2 [redacted]"),
    ]
    agent = agent_for([*script, "Done."], read, tool(write, requires_approval=lambda text: False))
    agent.run("Write [redacted].", thread="t")
    agent.run("Again.", thread="t")
    assert written == ["1 [redacted]", "2 [redacted]"][: 2 - has_secret]


def test_agent_state_serves_a_subclass():
    class Coding(AgentState):
        errors: int = 0

    def count(state: Coding) -> None:
        state.errors += 1

    assert run_node(count, agent_state("Hello.")).changes == {"errors": 1}
    assert run_node(count, agent_state("Hello.", state=Coding, errors=2)).changes == {"errors": 3}


def test_a_tools_deps_are_still_hidden():
    def look(bank: Deps[Bank], names: list[str]) -> None: ...

    assert list(tool(look).spec.parameters["properties"]) == ["names"]


def test_an_agents_graph_makes_its_prompt_anew_for_each_run():
    days = iter(["Monday", "Tuesday"])
    agent = agent_for(["Hi.", "Hi."], prompt=lambda _: next(days), deps=str).bind("Ada")
    graph = agent.graph
    for _ in range(2):
        graph.run(graph.state_type(messages=[Message("user", "Hi.")]))
    assert [request.messages[0].text for request in agent.model.requests] == ["Monday", "Tuesday"]


def test_a_cost_ceiling_needs_the_price_of_the_runs_own_model_alone():
    priced = ScriptedModel(["Hi."], usage=Usage(1, 1), price=Price(input=1, output=1))
    agent = Agent(ScriptedModel(), limits=Limits(run_cost=1), display="off")
    assert agent.run("Hi.", model=priced).output == "Hi."
