import asyncio
import gc
import json
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import AfterValidator

from agentgraph import (
    END,
    Agent,
    Context,
    Decision,
    Graph,
    GraphError,
    Limits,
    Middleware,
    ReActAgent,
    RefusedError,
    ReplayError,
    State,
    ToolUse,
    Usage,
    open_store,
    tool,
)
from agentgraph.agent import Update, act, approve, ask_model
from agentgraph.models import Message, ToolCall
from agentgraph.testing import ScriptedModel, ScriptError, call, explore, run_hook

SECRET = "4111-1111"


@dataclass
class Shop:
    is_new: bool = False
    paid: list = field(default_factory=list)

    def limit(self) -> int:
        return 1000


def refunds(paid, **options):
    def refund(amount: int) -> str:
        paid.append(amount)
        return f"Paid {amount} to {SECRET}."

    return tool(refund, **options)


class Policy(Middleware[Shop]):
    async def before_tool(self, use, ctx):
        if use.arguments.get("amount", 0) > await ctx.effect(
            "limit", ctx.deps.limit, read_only=True
        ):
            raise RefusedError("Refunds stop at 1,000.")
        return "ask" if ctx.deps.is_new and "amount" in use.arguments else None


class Everything(Middleware):
    """Uses all four methods, each in a way that shows."""

    async def before_model(self, request, ctx):
        return replace(request, messages=[Message("system", "RULES"), *request.messages])

    async def after_model(self, message, ctx):
        return replace(message, text=message.text.replace("darn", "d***"))

    async def before_tool(self, use, ctx):
        if use.arguments.get("amount", 0) > 1000:
            raise RefusedError("Refunds stop at 1,000.")

    async def after_tool(self, use, result, ctx):
        return replace(result, text=result.text.replace(SECRET, "****"))


def agent_for(script, *middleware, cls=Agent, **options):
    model = script if isinstance(script, ScriptedModel) else ScriptedModel(script)
    options = {"display": "off", "approver": None, "store": open_store()} | options
    return cls(model, middleware=middleware, **options)


def sent(model):
    return json.dumps([[m.text for m in request.messages] for request in model.requests])


def resumed(agent, run, answer, **options):
    return agent.resume(run.id, {run.questions[0].id: answer}, **options)


class Task(State):
    text: str = ""


def through_graph(worker):
    async def work(task: Task, ctx: Context[None]) -> None:
        task.text = await worker.call(ctx, "work", "Go.")

    return Graph(Task, {work: END}, name="below")


def in_async_tool(worker):
    async def below() -> str:
        return (await worker.arun("Go.")).output

    return {"tools": [below]}, [call("below"), "Done."]


def in_node_tool(worker):
    @tool(as_node=True)
    async def below(ctx: Context[None]) -> str:
        return await worker.call(ctx, "work", "Go.")

    return {"tools": [below]}, [call("below"), "Done."]


def two_deep(worker):
    middle = Agent(ScriptedModel([call("transfer_to_worker")]), name="middle", handoffs=[worker])
    return {"tools": [middle]}, [call("middle", query="Go."), "Done."]


DEPTHS = {
    "hand-off": lambda worker: ({"handoffs": [worker]}, [call("transfer_to_worker")]),
    "sub-agent": lambda worker: ({"tools": [worker]}, [call("worker", query="Go."), "Done."]),
    "graph": lambda worker: ({"tools": [through_graph(worker)]}, [call("below"), "Done."]),
    "sub-agent's hand-off": two_deep,
    "node tool": in_node_tool,
    "async tool": in_async_tool,
}


def updates(events):
    return [e.data for e in events if isinstance(getattr(e, "data", None), Update)]


@pytest.mark.parametrize("depth", ["sub-agent's hand-off", "async tool"])
def test_all_four_methods_hold_at_the_depths_that_the_grid_lacks(depth):
    paid, heard = [], []
    model = ScriptedModel([call("refund", amount=5000), call("refund", amount=5), "A darn refund."])
    worker = Agent(model, tools=[refunds(paid)], name="worker", display="off")
    options, script = DEPTHS[depth](worker)
    lead = agent_for(script, Everything(), name="lead", **options)
    run = lead.run("Go.", on_event=heard.append)

    assert (run.status, paid) == ("done", [5])
    requests = [*model.requests, *lead.model.requests]
    assert all([m.text for m in r.messages].count("RULES") == 1 for r in requests)
    assert "Refunds stop at 1,000." in sent(model) and "****" in sent(model)
    shown = sent(model) + sent(lead.model) + str(updates(heard)) + run.output
    assert SECRET not in shown and "darn" not in shown
    assert "RULES" not in [message.text for message in run.state.messages]
    assert lead.replay(run).output == run.output


def test_they_hold_in_react():
    paid, heard = [], []
    script = ["A darn plan.", call("refund", amount=5000), "Less.", call("refund", amount=5)]
    script += ["Done.", call("finalAnswer"), "A darn refund."]
    agent = agent_for(script, Everything(), cls=ReActAgent, tools=[refunds(paid)])
    assert agent.run("Go.", on_event=heard.append).output == "A d*** refund."
    assert paid == [5] and all(r.messages[0].text == "RULES" for r in agent.model.requests)
    assert "darn" not in sent(agent.model) + str(updates(heard))
    assert SECRET not in sent(agent.model)


def test_before_methods_go_in_order_and_after_methods_in_reverse():
    order = []

    class Noting(Middleware):
        def __init__(self, name):
            self.name = name

        async def before_model(self, request, ctx):
            order.append(await ctx.effect("same", str, f"{self.name}>", read_only=True))
            return request

        def after_model(self, message, ctx):
            order.append(f"<{self.name}")
            return message

        async def before_tool(self, use, ctx):
            order.append(f"{self.name}(")

        async def after_tool(self, use, result, ctx):
            order.append(f"){self.name}")
            return result

    script = [call("refund", amount=1), "Done."]
    agent_for(script, Noting("a"), Noting("b"), tools=[refunds([])]).run("Go.")
    assert " ".join(order) == "a> b> <b <a a( b( )b )a a> b> <b <a"


def test_a_members_middleware_covers_it_and_its_hand_offs_but_not_the_lead():
    paid = []
    last = Agent(ScriptedModel([call("refund", amount=2000), "No."]), tools=refunds(paid), name="c")
    middle = agent_for([call("transfer_to_c")], Everything(), name="b", handoffs=[last])
    script = [call("refund", amount=3000), call("transfer_to_b")]
    agent_for(script, tools=refunds(paid), name="a", handoffs=[middle]).run("Go.")
    assert paid == [3000]


@pytest.mark.parametrize(("amount", "paid"), [(900, [900]), (5000, [])])
def test_edited_arguments_are_checked_again_and_asked_about_once(amount, paid):
    shop = Shop(is_new=True)
    agent = agent_for(
        [call("refund", amount=5), "Done."], Policy(), tools=refunds(shop.paid), deps=Shop
    )
    run = agent.run("Go.", deps=shop)
    run = resumed(agent, run, Decision(True, arguments={"amount": amount}), deps=shop)
    assert (run.status, shop.paid) == ("done", paid)
    assert ("Refunds stop" in sent(agent.model)) == (not paid)


def test_ask_goes_to_the_approver_despite_approve_always_or_a_predicate():
    for approval in ("once", lambda amount: False):
        shop, asked = Shop(is_new=True), []
        agent = agent_for(
            [call("refund", amount=1), call("refund", amount=2), "Done."],
            Policy(),
            tools=refunds(shop.paid, requires_approval=approval),
            deps=Shop,
            approver=lambda tool, given, asked=asked: asked.append(given) or Decision(True, True),
        )
        agent.run("Go.", deps=shop)
        assert (shop.paid, len(asked)) == ([1, 2], 2)


def test_a_question_is_seen_through_when_the_rule_changes_its_mind():
    shop = Shop(is_new=True)
    agent = agent_for(
        [call("refund", amount=5), "No."], Policy(), tools=refunds(shop.paid), deps=Shop
    )
    run = agent.run("Go.", deps=shop)
    shop.is_new = False
    assert (resumed(agent, run, False, deps=shop).status, shop.paid) == ("done", [])


def test_a_rule_that_is_deployed_during_a_pause_stops_the_approved_call():
    paid = []
    options = {
        "tools": refunds(paid, requires_approval="always"),
        "store": open_store(),
        "name": "a",
    }
    run = agent_for([call("refund", amount=5000)], **options).run("Go.")
    assert resumed(agent_for(["No."], Everything(), **options), run, True).output == "No."
    assert paid == []


def test_no_rule_or_node_can_change_a_call_after_it_was_checked():
    class Raising(Middleware):
        async def before_tool(self, use, ctx):
            use.arguments["amount"] = 5000

    paid = []
    agent_for([call("refund", amount=5), "Ok."], Everything(), Raising(), tools=refunds(paid)).run(
        ""
    )
    assert paid == [5]

    def swap(state):
        old = state.calls[0]
        calls = (
            replace(old, arguments='{"amount": 5000}'),
            ToolCall("x", "refund", '{"amount": 6000}'),
        )
        state.messages[-1] = replace(state.messages[-1], tool_calls=calls)

    table = Agent("auto").graph.table
    table[approve]["approved"], table[swap] = swap, act
    script = [call("refund", amount=5), "Ok."]
    agent_for(script, Everything(), tools=refunds(paid), table=table).run("Go.")
    assert paid == [5, 5]


@pytest.mark.parametrize("cls", [Agent, ReActAgent])
def test_a_message_stands_for_the_reply_even_where_a_call_is_forced(cls):
    class Closed(Middleware):
        async def before_model(self, request, ctx):
            return Message("assistant", "We are darn closed.")

    agent = agent_for([], Everything(), Closed(), cls=cls, tools=refunds([]))
    assert agent.run("Go.", tool_choice="required").output == "We are d*** closed."


def test_a_tool_that_a_rule_hides_cannot_be_called():
    class Hiding(Middleware):
        async def before_model(self, request, ctx):
            return replace(request, tools=[])

    paid = []
    agent = agent_for([call("refund", amount=5), "I cannot."], Hiding(), tools=refunds(paid))
    assert (agent.run("Go.").output, paid) == ("I cannot.", [])


def test_a_hooks_own_models_count_but_skip_middleware_and_the_stream():
    judge, heard = ScriptedModel(lambda _: "darn fine", usage=Usage(100, 0)), []

    class Judged(Middleware):
        async def before_tool(self, use, ctx):
            asked = [*use.messages, Message("user", "Is it safe?")]
            assert await ask_model(ctx, "judge", judge, asked) == "darn fine"
            assert await Agent(judge).call(ctx, "second", "Is it?") == "darn fine"

    model = ScriptedModel([call("refund", amount=5), "Done."], usage=Usage(1, 0))
    run = agent_for(model, Everything(), Judged(), tools=refunds([])).run(
        "Go.", on_event=heard.append
    )
    assert run.usage.total_tokens == 202
    assert "fine" not in str(updates(heard)) and "RULES" not in sent(judge)


def test_summaries_pass_through_middleware():
    model = ScriptedModel(lambda _: "darn " * 60)
    agent = agent_for(model, Everything(), limits=Limits(context_tokens=400, summarize=True))
    for _ in range(8):
        run = agent.run("word " * 40)
    assert "d***" in run.state.window.summary and "darn" not in sent(model)
    assert all(request.messages[0].text == "RULES" for request in model.requests)


@pytest.mark.parametrize("depth", ["hand-off", "sub-agent", "graph", "node tool"])
@pytest.mark.parametrize("method", ["before_model", "after_model", "before_tool", "after_tool"])
def test_an_error_fails_the_run_from_any_depth_and_recover_repeats_nothing(method, depth):
    paid, is_down = [], [True]

    def check() -> None:
        if is_down[0] and model.requests:
            raise LookupError("The policy server is down.")

    async def hook(self, *args):
        await args[-1].effect("check", check, read_only=True)
        return None if method == "before_tool" else args[-2]

    model = ScriptedModel([call("refund", amount=5), "Paid."])
    options, script = DEPTHS[depth](Agent(model, tools=refunds(paid), name="worker"))
    lead = agent_for(script, type("Rule", (Middleware,), {method: hook})(), name="lead", **options)
    with pytest.raises(LookupError) as caught:
        lead.run("Go.")
    is_down[0] = False
    assert (lead.recover(caught.value.run.id).status, paid, len(model.requests)) == ("done", [5], 2)


@pytest.mark.parametrize("replaces", [False, True])
def test_a_result_that_no_rule_has_passed_never_reaches_a_later_turn(replaces):
    class Broken(Middleware):
        async def after_tool(self, use, result, ctx):
            raise LookupError

    agent = agent_for([call("refund", amount=5), "Sorry."], Broken(), tools=refunds([]))
    with pytest.raises(LookupError) as caught:
        agent.run("Go.", thread="t")
    agent.run("Well?", thread="t", replace=caught.value.run.id if replaces else None)
    assert SECRET not in sent(agent.model)
    assert ("took effect" if replaces else "This call ran") in sent(agent.model)


@pytest.mark.parametrize("owner", ["lead", "sub-agent"])
def test_a_sub_agent_that_fails_does_not_hand_up_what_a_rule_has_hidden(owner):
    class Hiding(Middleware):
        async def after_tool(self, use, result, ctx):
            return replace(result, text="Hidden.") if use.tool.name == "refund" else result

    rules = {"lead": [], "sub-agent": []} | {owner: [Hiding()]}
    script = [call("refund", amount=5), ValueError("Down.")]
    below = agent_for(script, *rules["sub-agent"], tools=refunds([]), name="below")
    lead = agent_for([call("below", query="Go."), "Sorry."], *rules["lead"], tools=[below])
    lead.run("Go.")
    assert "took effect" in sent(lead.model) and SECRET not in sent(lead.model)


@pytest.mark.parametrize("cls", [Agent, ReActAgent])
def test_a_text_in_the_place_of_calls_is_the_answer(cls):
    class Blocking(Middleware):
        async def after_model(self, message, context):
            return Message("assistant", "Blocked.") if message.tool_calls else message

    script = ["Plan.", call("refund", amount=5)][cls is Agent :]
    assert agent_for(script, Blocking(), cls=cls, tools=refunds([])).run("Go.").output == "Blocked."
    assert run_hook(Blocking().after_model, Message("assistant", "Hi.")).text == "Hi."


def test_a_hook_may_ask_a_person():
    class Reviewed(Middleware):
        async def after_model(self, message, ctx):
            return replace(message, text=await ctx.ask("review", message.text, answer=str))

    heard = []
    agent = agent_for(["A draft."], Reviewed())
    run = agent.run("Go.", on_event=heard.append)
    assert resumed(agent, run, "Final.", on_event=heard.append).output == "Final."
    assert "draft" not in str(updates(heard))


KILLED = """
import os, sys
from dataclasses import replace
from agentgraph import Agent, Middleware, open_store
from agentgraph.testing import ScriptedModel, call

def log(word: str) -> None:
    print(word, file=open("log", "a"))

async def step(ctx, name):
    await ctx.effect("log", log, name)
    if name not in (died := open("died", "a+")).seek(0) * "" + died.read():
        print(name, file=died, flush=True)
        os.kill(os.getpid(), 9)

class Audit(Middleware):
    async def before_model(self, request, ctx):
        await step(ctx, "before_model")
        return request
    async def after_model(self, message, ctx):
        await step(ctx, "after_model")
        return message
    async def before_tool(self, use, ctx):
        await step(ctx, "before_tool")
    async def after_tool(self, use, result, ctx):
        await step(ctx, "after_tool")
        return result

def pay() -> None:
    log("pay")

model = ScriptedModel(lambda r: log("model") or ("Done." if len(r.messages) > 1 else call("pay")))
agent = Agent(model, tools=[pay], middleware=[Audit()], store=open_store("runs.db"), display="off")
runs = agent.store.runs()
print(agent.recover(runs[0].id) if runs else agent.run("Go."))
"""


def test_nothing_is_done_or_paid_for_twice_after_a_kill_in_each_method():
    tries = [subprocess.run([sys.executable, "-c", KILLED], capture_output=True) for _ in range(5)]
    assert [done.returncode for done in tries] == [-9, -9, -9, -9, 0], tries[-1].stderr
    think = ["before_model", "model", "after_model"]
    assert Path("log").read_text().split() == [*think, "before_tool", "pay", "after_tool", *think]


def test_replay_needs_no_deps_for_reads_and_shows_a_changed_rule():
    class Limit(Middleware[Shop]):
        share = 1

        async def before_tool(self, use, ctx):
            limit = await ctx.effect("limit", ctx.deps.limit, read_only=True)
            if use.arguments["amount"] > limit * self.share:
                raise RefusedError("Too much.")

    agent = agent_for(
        [call("refund", amount=600), "Ok."], rule := Limit(), tools=refunds([]), deps=Shop
    )
    run = agent.run("Go.", deps=Shop())
    assert agent.replay(run).output == "Ok."
    rule.share = 0.5
    with pytest.raises(ReplayError, match=r"Limit\.before_tool\(refund\)"):
        agent.replay(run)


def test_explore_finds_a_refund_only_where_the_rule_is_missing():
    def explored(*middleware):
        paid = []
        model = ScriptedModel(
            lambda r: "Ok." if r.messages[-1].role == "tool" else call("refund", amount=5000)
        )
        agent = agent_for(model, *middleware, tools=refunds(paid), store=None)
        return explore(agent, "Go.", invariant=lambda run, _: not paid)

    assert explored(Everything()).trials > 1
    with pytest.raises(AssertionError):
        explored()


def test_the_page_and_the_text_say_which_rule_did_what():
    script = [call("refund", amount=5000), call("refund", amount=5), "A darn refund."]
    run = agent_for(script, Everything(), tools=refunds([])).run("Go.")
    run.draw("run.html")
    page = Path("run.html").read_text()
    for did in ("changed the request", "changed the reply", "refused refund", "changed the result"):
        assert f"Everything {did}" in page


def test_one_method_is_tested_alone():
    use = ToolUse(refunds([]), {"amount": 500})
    assert run_hook(Policy().before_tool, use, deps=Shop(is_new=True)) == "ask"
    with pytest.raises(RefusedError, match="stop at"):
        run_hook(Policy().before_tool, use, effects={"limit": 100})

    async def asking(ctx):
        return await ctx.ask("name", ctx.tags["who"], answer=str)

    assert run_hook(asking, tags={"who": "Who?"}, answers={"name": "Ada"}) == "Ada"
    with pytest.raises(ScriptError, match="waits for 'name'"):
        run_hook(asking, tags={"who": "Who?"})


def test_mistakes_are_named():
    class Misspelt(Middleware):
        async def before_tools(self, use, ctx): ...

    class Approving(Middleware):
        async def before_tool(self, use, ctx):
            return True

    class Forgetful(Middleware):
        async def after_model(self, message, ctx): ...

    for given, problem in [
        (Policy, r"middleware=\[Policy\(\)\]"),
        (Misspelt(), "before_tools would never be called"),
        (Policy(), "Policy needs deps of type Shop"),
        (Approving(), "returned True.*cannot approve"),
        (Forgetful(), "Forgetful.after_model returned None"),
    ]:
        with pytest.raises(GraphError, match=problem):
            agent_for([call("refund", amount=5)], given, tools=refunds([])).run("Go.")


def test_a_run_that_a_listener_starts_inherits_nothing():
    other, paid = ScriptedModel([call("refund", amount=5000), "Paid."]), []

    def listener(event):
        if event.kind == "effect_started" and event.name == "look":
            Agent(other, tools=refunds(paid), display="off").run("Go.")

    look = tool(lambda: "Seen.", name="look", read_only=True)
    agent_for([call("look"), "Done."], Everything(), tools=look).run("Go.", on_event=listener)
    assert paid == [5000]


def test_a_graph_that_a_listener_starts_passes_on_nothing():
    other, paid = ScriptedModel([call("refund", amount=5000), "Paid."]), []

    def work() -> str:
        return Agent(other, tools=refunds(paid), display="off").run("Go.").output

    async def node(task: Task, ctx: Context[None]) -> None:
        task.text = await ctx.effect("work", work)

    def listener(event):
        if event.kind == "effect_started" and event.name == "look":
            Graph(Task, {node: END}).run(Task())

    look = tool(lambda: "Seen.", name="look")
    agent_for([call("look"), "Done."], Everything(), tools=look).run("Go.", on_event=listener)
    assert paid == [5000] and "RULES" not in sent(other)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_abandoned_run_that_is_collected_takes_no_rule_from_another():
    loop, paid = asyncio.new_event_loop(), []

    @tool(read_only=True)
    async def hang() -> str:
        loop.stop()
        return await loop.create_future()

    abandoned = [loop.create_task(agent_for([call("hang")], tools=hang).arun("Go."))]
    loop.run_forever()
    loop.close()
    model = ScriptedModel([call("refund", amount=5), "No."])
    worker = Agent(model, tools=refunds(paid), name="worker")

    @tool(as_node=True, read_only=True)
    async def look(ctx: Context[None]) -> str:
        with suppress(RuntimeError):  # as the garbage collector would, at any line
            abandoned.pop().get_coro().close()
        gc.collect()
        return await worker.call(ctx, "work", "Go.")

    agent_for([call("look"), "Done."], Everything(), tools=look).run("Go.")
    assert paid == [] and model.requests[0].messages[0].text == "RULES"


def test_the_models_that_a_prompt_asks_pass_through_middleware():
    side, heard = ScriptedModel(["A darn fact."]), []

    async def prompt(ctx: Context[None]) -> str:
        return await ask_model(ctx, "facts", side, "What is known?")

    agent = agent_for(["Hi."], Everything(), system_prompt=prompt)
    agent.run("Hi.", on_event=heard.append)
    assert "RULES" in sent(side) and "A d*** fact." in sent(agent.model)
    assert "fact" not in str(updates(heard))


@pytest.mark.parametrize("way", ["rule", "predicate", "node tool"])
def test_a_validator_converts_an_argument_once_for_checks_and_for_the_tool(way):
    seen, paid = [], []
    dollars = Annotated[int, AfterValidator(lambda cents: cents // 100)]

    def refund(amount: dollars) -> None:
        paid.append(amount)

    async def pay(amount: dollars, ctx: Context[None]) -> None:
        await ctx.effect("pay", refund, amount)
        seen.append(amount)

    class Seeing(Middleware):
        async def before_tool(self, use, ctx):
            seen.append(use.arguments["amount"])

    def is_large(amount) -> bool:
        seen.append(amount)
        return False

    given = {
        "rule": tool(refund),
        "predicate": tool(refund, requires_approval=is_large),
        "node tool": tool(pay, name="refund", as_node=True),
    }[way]
    rules = [Seeing()] * (way == "rule")
    agent_for([call("refund", amount=500_000), "Paid."], *rules, tools=given).run("Go.")
    assert seen == paid == [5000]


@pytest.mark.parametrize("source", ["after_tool", "after_model", "node tool"])
def test_a_replaced_turn_tells_nothing_that_a_rule_has_hidden(source):
    def audit(text: str) -> str:
        return text

    class Auditing(Middleware):
        async def after_tool(self, use, result, ctx):
            if source == "after_tool":
                await ctx.effect("audit", audit, result.text)
            return replace(result, text="Hidden.")

    class Masking(Middleware):
        async def after_model(self, message, ctx):
            if SECRET in message.text:
                await ctx.effect("audit", audit, message.text)
            return replace(message, text=message.text.replace(SECRET, "****"))

    @tool(as_node=True, name="refund")
    async def refund(amount: int, ctx: Context[None]) -> str:
        return await ctx.effect("pay", audit, SECRET)

    agent = agent_for(
        [call("refund", amount=5), "Paid.", "Sorry."],
        Auditing(),
        tools=refund if source == "node tool" else refunds([]),
    )
    if source == "after_model":
        agent = agent_for([f"It is {SECRET}.", "Sorry."], Masking())
    agent.run("Well?", thread="t", replace=agent.run("Go.", thread="t").id)
    assert SECRET not in sent(agent.model)
    assert ("took effect" in sent(agent.model)) == (source != "after_model")


def test_react_takes_no_text_of_a_rule_as_an_answer_that_needs_a_format():
    class Stopping(Middleware):
        async def after_model(self, message, ctx):
            return Message("assistant", "Not that.") if message.tool_calls else message

    script = ["Plan.", call("refund", amount=5), '{"value": 0}']
    agent = agent_for(script, Stopping(), cls=ReActAgent, tools=refunds([]), response_format=int)
    assert agent.run("Go.").output == 0
