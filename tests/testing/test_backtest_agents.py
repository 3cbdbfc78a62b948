import asyncio
import gc
import json
import shutil
import uuid
import weakref
from decimal import Decimal
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import Field

from agentgraph import (
    Agent,
    ConflictError,
    Context,
    Decision,
    Deps,
    GraphError,
    InDoubtError,
    Limits,
    Middleware,
    ModelError,
    RefusedError,
    load_run,
    open_store,
    tool,
)
from agentgraph.testing import Action, ScriptedModel, abacktest, backtest, call
from tests.durability.test_format_2 import SAMPLES, clerk, payments, trips
from tests.kit import Outside
from tests.testing.desk import Desk, follower, instead, plan, results_seen

REFUND, LARGE = call("refund", amount=50), call("refund", amount=500)
EMAIL, BALANCE = call("email", to="ada", body="Hello"), call("balance")


@pytest.fixture
def desk():
    yield (desk := Desk())
    assert desk.written == []


def one(agent, run, **options):
    [result] = backtest(agent, [run], **options).results
    return result


def test_an_unchanged_agent_does_the_same_and_its_model_is_live(desk):
    run = desk.record(BALANCE, LARGE, EMAIL, agent=desk.agent(follower(answer=results_seen)))
    model = follower(answer=results_seen)
    result = one(desk.agent(model, approver=lambda *_: pytest.fail("it was asked")), run)
    assert (result.outcome, result.passed, result.problem) == ("same", True, None)
    assert result.actions == result.recorded_actions
    assert result.actions == [
        Action("approval", "refund", {"amount": 500}),
        Action("call", "refund", {"amount": 500}),
        Action("call", "email", {"to": "ada", "body": "Hello"}),
    ]
    assert result.run.output == "main:0:1 receipt-1 sent"
    assert (len(model.requests), desk.read) == (4, [])
    assert (result.tokens, result.cost, result.recorded.id) == (4000, Decimal("0.04"), run.id)


@pytest.mark.parametrize(
    ("rounds", "title", "problem"),
    [
        (
            [call("refund", amount=80), EMAIL],
            "refund: higher amount",
            "It would have called refund(amount=80), recorded 50.",
        ),
        (
            [LARGE, EMAIL],
            "refund: higher amount",
            "It would have asked to call refund(amount=500), recorded 50.",
        ),
        (
            [call("refund", amount=50, currency="EUR")],
            "refund: other currency",
            'It would have called refund(amount=50, currency="EUR"), recorded no currency.',
        ),
        (
            [EMAIL, REFUND],
            "email in the place of refund",
            'It would have called email(to="ada", body="Hello"), recorded refund(amount=50).',
        ),
        (
            [[EMAIL, REFUND]],
            "email in the place of refund",
            'It would have called email(to="ada", body="Hello"), recorded refund(amount=50).',
        ),
        (
            [REFUND],
            "email: call left out",
            'It would not have called email(to="ada", body="Hello").',
        ),
        (
            [REFUND, EMAIL, REFUND],
            "refund: new call",
            "It would have called refund(amount=50), recorded nothing.",
        ),
        (
            [REFUND, EMAIL, call("label", text="x")],
            "label: new call",
            'It would have called label(text="x"), recorded nothing.',
        ),
    ],
)
def test_other_actions_stop_the_case(desk, rounds, title, problem):
    result = one(desk.agent(instead(*rounds)), desk.record([REFUND, EMAIL]))
    assert (result.outcome, result.passed) == ("changed_actions", False)
    assert (result.change.title, result.problem) == (title, problem)


def test_other_words_are_only_a_changed_answer(desk):
    result = one(desk.agent(follower(answer="Finished.")), desk.record(REFUND))
    assert (result.outcome, result.passed, result.run.text) == ("changed_answer", True, "Finished.")


def test_calls_are_compared_as_the_tool_would_get_them(desk):
    run = desk.record(LARGE, EMAIL)
    spelt_out = call("refund", currency="USD", amount="500.0")
    reworded = call("email", to="ada", body="Good day")
    assert one(desk.agent(instead(spelt_out, EMAIL)), run).outcome == "same"
    agent = desk.agent(instead(LARGE, reworded))
    assert one(agent, run).change.title == "email: other body"
    assert one(agent, run, ignore={"email": ["body"]}).outcome == "same"
    assert one(agent, run, ignore={"refund": ["body"], "email": ["to"]}).change.paths == [["body"]]


def test_a_random_default_is_no_change(desk):
    @tool(requires_approval="always")
    def book(note: str, id: Annotated[str, Field(default_factory=lambda: uuid.uuid4().hex)]):
        return "booked"

    run = desk.record(call("book", note="a"), agent=desk.agent(None, book))
    agent = desk.agent(instead(call("book", note="b")), book)
    assert one(agent, run, ignore={"book": ["note"]}).outcome == "same"


def test_two_secrets_are_not_taken_for_one(desk):
    change = tool(lambda password: "changed", name="change")
    run = desk.record(call("change", password="one"), agent=desk.agent(None, change))
    assert one(desk.agent(None, change), run).outcome == "same"
    result = one(desk.agent(instead(call("change", password="another")), change), run)
    assert result.change.title == "change: masked password"
    assert "another" not in f"{result.problem} {result.actions}"


def test_a_read_gets_what_was_read_after_the_same_writes(desk):
    run = desk.record(BALANCE, BALANCE, REFUND, BALANCE)

    def seen(*rounds):
        model = instead(*rounds)
        assert one(desk.agent(model), run).outcome == "same"
        return results_seen(model.requests[-1])

    assert seen(REFUND, BALANCE) == "receipt-1 main:1:3"
    spelt_out = call("balance", account="main")
    assert seen(BALANCE, spelt_out, BALANCE, REFUND) == "main:0:1 main:0:2 main:0:2 receipt-1"
    assert desk.read == []


@pytest.mark.parametrize("rounds", [[REFUND, BALANCE], [call("balance", account="b"), REFUND]])
def test_a_read_that_was_not_recorded_there_needs_live_reads(desk, rounds):
    run, agent = desk.record(BALANCE, REFUND), desk.agent(instead(*rounds))
    result = one(agent, run)
    assert (result.outcome, desk.read) == ("unfinished", [])
    assert result.problem.startswith("It would have read balance(")
    assert (one(agent, run, live_reads=True).outcome, len(desk.read)) == ("same", 1)


def test_a_read_past_the_end_of_a_cancelled_run_says_so(desk):
    store, guarded = open_store(), tool(lambda: "", name="wait", requires_approval="always")
    first = Agent(ScriptedModel([call("wait")]), tools=[guarded], approver=None, display="off")
    run = store.cancel(first.run("Go.", store=store).id)
    first.model, first.tools = ScriptedModel([BALANCE]), [desk.tools["balance"]]
    result = one(first, run)
    assert (result.outcome, "live_reads" in result.problem) == ("unfinished", False)
    assert "The recorded run is cancelled" in result.problem


def test_a_tool_that_was_marked_as_a_read_since_is_a_read(desk):
    unmarked = tool(desk.tools["balance"].fn)
    run = desk.record(BALANCE, REFUND, agent=desk.agent(None, unmarked))
    result = one(desk.agent(instead(REFUND)), run)
    assert (result.outcome, [a.name for a in result.recorded_actions]) == ("same", ["refund"])
    assert one(desk.agent(), run).outcome == "same"


def test_a_tool_named_like_an_agents_own_effect_is_still_a_write(desk):
    tools = [
        tool(lambda: desk.written.append(1), name=n, idempotent=True) for n in ("model", "validate")
    ]
    for name in ("model", "validate"):
        run = desk.record(call(name), agent=desk.agent(None, *tools))
        assert one(desk.agent(None, *tools), run).outcome == "same"
        assert one(desk.agent(instead(), *tools), run).change.title == f"{name}: call left out"


def test_todays_predicate_decides_who_is_asked(desk):
    always = tool(desk.tools["refund"], requires_approval="always")
    never = tool(desk.tools["refund"], requires_approval="never")
    assert (
        one(desk.agent(None, always), desk.record(REFUND)).change.title == "refund: needs approval"
    )
    assert (
        one(desk.agent(None, never), desk.record(LARGE)).change.title == "refund: approval left out"
    )
    denied = desk.record(LARGE, agent=desk.agent(approver=lambda *_: False))
    assert one(desk.agent(), denied).outcome == "same"
    assert one(desk.agent(None, never), denied).change.title == "refund: skips approval"


def test_a_persons_edit_is_made_again(desk):
    editor = desk.agent(approver=lambda *_: Decision(True, arguments={"amount": 120}))
    result = one(desk.agent(), desk.record(LARGE, agent=editor))
    assert (result.outcome, result.actions[-1].arguments["amount"]) == ("same", 120)


def test_calls_may_be_spread_over_other_rounds(desk):
    other = call("refund", amount=600)
    assert one(desk.agent(instead(LARGE, other)), desk.record([LARGE, other])).outcome == "same"
    assert one(desk.agent(instead([LARGE, other])), desk.record(LARGE, other)).outcome == "same"


def test_a_paused_run_is_the_same_if_it_pauses_there_again(desk):
    run = desk.record(EMAIL, LARGE, agent=desk.agent(approver=None))
    result = one(desk.agent(), run)
    assert (result.outcome, result.run.status) == ("same", "paused")
    assert one(desk.agent(instead(EMAIL)), run).change.title == "refund: approval left out"


@pytest.mark.parametrize("error", [ValueError("no"), TimeoutError(), InDoubtError("lost")])
def test_a_call_that_failed_fails_again_and_a_repeat_is_a_change(desk, error):
    def pay() -> str:
        desk.written.append("pay")
        raise error

    pay = tool(pay)
    run = desk.record(call("pay"), agent=desk.agent(follower(answer=results_seen), pay))
    assert one(desk.agent(follower(answer=results_seen), pay), run).outcome == "same"
    assert one(desk.agent(instead(call("pay"), call("pay")), pay), run).outcome == "changed_actions"


def test_a_model_that_fails_leaves_its_case_unfinished_and_scored(desk):
    agent = desk.agent(ScriptedModel(lambda _: ModelError("busy")))
    report = backtest(agent, [desk.record(REFUND)], scorers={"acts": lambda r: len(r.actions) + 1})
    assert (report.outcomes, report.means) == ({"unfinished": 1}, {"acts": 1})
    assert report.results[0].problem == "ModelError: busy"


def test_reused_replies_ask_no_model_until_a_request_differs(desk):
    run, model = desk.record(BALANCE, REFUND), follower(answer="Live.")
    result = one(desk.agent(model), run, reuse_replies=True)
    assert (result.outcome, model.requests, result.cost) == ("same", [], 0)
    reworded = desk.agent(model)
    reworded.system_prompt = "Help, kindly."
    assert one(reworded, run, reuse_replies=True).run.text == "Live."


def team(desk, lead=None, member=None):
    billing = desk.agent(member, name="billing")
    return desk.agent(lead, handoffs=[billing])


def test_a_hand_off_is_an_action(desk):
    run = desk.record(call("transfer_to_billing"), REFUND, agent=team(desk))
    result = one(team(desk), run)
    assert (result.outcome, [a.kind for a in result.actions]) == ("same", ["handoff", "call"])
    title = one(team(desk, instead(REFUND)), run).change.title
    assert title == "refund in the place of transfer_to_billing"
    assert (
        one(team(desk, member=instead(REFUND, LARGE)), run).change.title == "refund: higher amount"
    )


def test_a_sub_agents_calls_are_matched_whatever_it_is_told(desk):
    def boss(model=None, helper=None):
        return desk.agent(model, tool(desk.agent(helper, name="clerk")))

    run = desk.record(call("clerk", query=plan(LARGE)), agent=boss())
    result = one(boss(instead(call("clerk", query=plan(BALANCE)), EMAIL), instead(LARGE)), run)
    assert [(a.name, a.within) for a in result.actions] == [
        *[("refund", ("clerk",))] * 2,
        ("email", ()),
    ]
    assert one(boss(), run).outcome == "same"
    assert one(boss(helper=instead(REFUND)), run).change.title == "refund: lower amount"
    assert one(boss(instead(LARGE)), run).change.title == "refund: made in the top graph"


def test_a_turn_gets_its_whole_history_under_todays_budget(desk):
    tight = {"limits": Limits(context_tokens=900)}
    agent = desk.agent(follower(answer="word " * 200, usage=None), **tight)
    turns = [desk.record(agent=agent, thread="t") for _ in range(8)]
    assert turns[-1].state.thread.earlier

    def sent(run=turns[-1], **options):
        model = follower(usage=None)
        assert one(desk.agent(model, **options), run).problem is None
        return model.requests[0].messages[1:]

    assert sent() == agent.history("t", store=desk.store)[:-1]
    assert len(sent(**tight)) < 8
    assert one(agent, turns[-1], reuse_replies=True).tokens == 0
    desk.store.export(turns[-1].id, "turn.jsonl")
    assert "left out" in sent(load_run("turn.jsonl"))[0].text


def test_todays_tools_and_limits_hold(desk):
    run = desk.record(BALANCE, BALANCE, REFUND)
    with pytest.warns(match="max_iterations=2"):
        assert one(desk.agent(max_iterations=2), run).change.title == "refund: call left out"
    assert "TokenLimitError" in one(desk.agent(limits=Limits(run_tokens=1500)), run).problem
    model = follower()
    assert one(Agent(model, tools=desk.tools["refund"]), run).outcome == "same"
    assert [spec.name for spec in model.requests[0].tools] == ["refund"]


def test_a_replaced_turn_is_not_in_the_history_and_its_repeat_asks_a_person(desk):
    agent = desk.agent()
    first = desk.record(REFUND, agent=agent, thread="t")
    again = desk.record(REFUND, agent=agent, thread="t", replace=first)
    assert again.status == "paused"
    model = follower()
    report = backtest(desk.agent(model), [again, first], concurrency=1)
    assert report.outcomes == {"same": 2}
    called = [call.name for message in model.requests[0].messages for call in message.tool_calls]
    assert called == ["list_withdrawn_calls"]
    agent.resume(again, {again.questions[0].id: True}, store=desk.store)
    desk.written.clear()
    result = one(desk.agent(), again.id, store=desk.store)
    assert (result.outcome, [a.kind for a in result.actions]) == ("same", ["approval", "call"])


def test_a_skill_is_read_as_it_is_today(desk):
    def with_skill(text):
        Path("skills/tone").mkdir(parents=True, exist_ok=True)
        Path("skills/tone/SKILL.md").write_text(f"---\nname: tone\ndescription: How.\n---\n{text}")
        return desk.agent(follower(answer=results_seen), skills="skills")

    run = desk.record(call("load_skill", name="tone"), agent=with_skill("Be curt."))
    assert "Be kind." in one(with_skill("Be kind."), run).run.text


class User:
    def __init__(self, name="nobody"):
        self.name = name


def test_deps_are_made_from_each_runs_tags(desk):
    def whoami(user: Deps[User]) -> str:
        return user.name

    model = follower(answer=lambda request: request.messages[0].text)
    agent = Agent(model, lambda u: f"Help {u.name}.", [tool(whoami, read_only=True)], deps=User)
    bound = agent.bind(make=lambda tags: User(tags["user"]))
    run = desk.record(call("whoami"), agent=bound, tags={"user": "ada"}, display="off")
    assert one(bound, run).outcome == "same"
    assert one(agent, run, make_deps=lambda tags: User(tags["user"])).outcome == "same"
    assert one(bound, run, make_deps=User).run.text == "Help nobody."
    assert one(agent, run).problem == "It needs deps.name. Pass make_deps=."


def test_a_cases_run_never_goes_on_in_the_real_world(desk):
    agent, stopped = desk.agent(), one(desk.agent(instead(EMAIL)), desk.record(REFUND)).run
    paused = one(agent, desk.record(LARGE, agent=desk.agent(approver=None))).run
    stopped.store.export(stopped.id, "case.jsonl")
    for verb in (
        lambda: agent.recover(stopped),
        lambda: agent.recover(load_run("case.jsonl")),
        lambda: agent.fork(stopped, at=0),
        lambda: agent.resume(paused, {paused.questions[0].id: True}),
    ):
        with pytest.raises(ConflictError, match="is a backtest's"):
            verb()


def test_runs_may_be_named_in_three_ways_and_a_missing_one_is_counted(desk):
    runs = [desk.record(REFUND) for _ in range(3)]
    named = [runs[0], desk.store.info(runs[1].id), runs[2].id, "0" * 16]
    report = asyncio.run(abacktest(desk.agent(), named, store=desk.store, trials=2))
    assert [(r.case.id, r.trial) for r in report.results[:3]] == [
        (runs[0].id, 0),
        (runs[0].id, 1),
        (runs[1].id, 0),
    ]
    assert (report.outcomes, report.results[-1].run) == ({"same": 6, "unfinished": 2}, None)


def test_turns_of_one_conversation_are_one_group(desk):
    agent = desk.agent()
    runs = [desk.record(agent=agent) for _ in range(3)]
    runs += [desk.record(thread="t") for _ in range(2)] + [desk.record()]
    assert backtest(agent, reversed(runs)).estimate("passed").groups == 3


def test_journals_leave_memory_and_outlive_the_store():
    records = weakref.WeakSet()

    def note(result):
        records.update([result.run.record, result.recorded.record])
        return 1

    with open_store("runs.db") as store:
        desk = Desk(store)
        ids = [desk.record(REFUND).id for _ in range(20)]
        report = backtest(desk.agent(), ids, store=store, scorers={"one": note}, concurrency=1)
    gc.collect()
    assert (report.means, len(records) <= 2) == ({"one": 1}, True)
    assert [(r.run.output, r.recorded.id) for r in report.results] == [("Done.", id) for id in ids]


def test_it_stops_at_the_ceiling_with_what_it_has(desk):
    runs = [desk.record(REFUND) for _ in range(9)]
    report = backtest(desk.agent(), runs, max_cost=0.05, concurrency=1)
    assert (len(report.results), report.cost) == (3, Decimal("0.06"))
    assert "It stopped after 3 of 9: it had cost $0.060, and the ceiling is $0.050." in str(report)
    unpriced = backtest(desk.agent(follower(price=None)), runs, max_cost=1, concurrency=1)
    assert (len(unpriced.results), "price is not known" in unpriced.cut_short) == (1, True)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"subject": print}, "takes an Agent or a Graph"),
        ({"runs": []}, "one or more runs"),
        ({"runs": "last"}, "a list of runs"),
        ({"runs": ["abc"]}, "Pass store="),
        ({"ignore": {"email": "body"}}, "a list of arguments"),
        ({"scorers": [len]}, "a dict of functions"),
        ({"scorers": {"passed": len}}, "another name"),
        ({"trials": 0}, "trials must be"),
        ({"max_cost": -1}, "max_cost must be"),
        ({"make_deps": User()}, "make_deps is a function"),
    ],
)
def test_bad_arguments(desk, options, problem):
    with pytest.raises(GraphError, match=problem):
        backtest(**{"subject": desk.agent(), "runs": [desk.record()]} | options)


def test_todays_middleware_runs_and_its_effects_are_held_to_the_recording(desk):
    class Cap(Middleware):
        def __init__(self, most, asks_over=1000):
            self.most, self.asks_over = most, asks_over

        async def before_tool(self, use, ctx):
            if use.arguments.get("amount", 0) > self.most:
                raise RefusedError("Too much.")
            return "ask" if use.arguments.get("amount", 0) > self.asks_over else None

    def audit(line: str) -> None:
        desk.written.append(line)

    class Audit(Middleware):
        async def after_tool(self, use, result, ctx):
            await ctx.effect("audit", audit, use.tool.name)
            return result

    def ruled(*middleware):
        return desk.agent(middleware=middleware)

    run = desk.record(
        [BALANCE, call("balance", account="b")], REFUND, agent=ruled(Cap(99), Audit())
    )
    assert one(ruled(Cap(99), Audit()), run).outcome == "same"
    assert one(ruled(Cap(10), Audit()), run).change.title == "refund: call left out"
    assert one(ruled(Cap(99, asks_over=10), Audit()), run).change.title == "refund: needs approval"
    assert one(ruled(Audit()), desk.record(REFUND)).change.title == "audit: new call"
    assert one(ruled(), run).outcome == "changed_actions"


def test_a_node_tools_body_runs_and_its_effects_and_questions_are_matched(desk):
    def pay(amount: int) -> str:
        desk.written.append(amount)
        return "paid"

    def agent(fee=0, model=None):
        @tool(as_node=True)
        async def settle(amount: int, ctx: Context) -> str:
            await ctx.sleep("rest", fee * 9000)
            sure = await ctx.ask("sure", "Pay?", answer=bool, responder=lambda: True)
            return await ctx.effect("pay", pay, amount + fee) if sure else "kept"

        return desk.agent(model, settle)

    first, second = call("settle", amount=1), call("settle", amount=2)
    run = desk.record([first, second], agent=agent())
    result = one(agent(), run)
    assert (result.outcome, result.actions[1]) == (
        "same",
        Action("call", "pay", {"amount": 1}, ("settle",)),
    )
    assert one(agent(model=instead(first, second)), run).outcome == "same"
    assert not one(agent(model=instead([second, first])), run).passed
    assert one(agent(fee=5), run).problem == "It would have called pay(amount=6), recorded 1."


@pytest.mark.parametrize("parallel", [True, False])
def test_only_parallel_sub_agents_may_swap(desk, parallel):
    def boss(model=None):
        return desk.agent(model, tool(desk.agent(name="clerk"), parallel=parallel))

    tasks = [call("clerk", query=plan(task)) for task in (REFUND, EMAIL)]
    run = desk.record(tasks, agent=boss())
    assert one(boss(), run).passed
    assert one(boss(instead(tasks[::-1])), run).passed == parallel


def test_a_prompt_gets_what_it_read_then(desk):
    async def prompt(ctx):
        return await ctx.effect("balance", desk.tools["balance"].fn, read_only=True)

    def agent(model):
        return Agent(model, prompt, desk.tools["refund"], display="off")

    run, model = desk.record(REFUND, agent=agent(follower())), follower()
    assert (one(agent(model), run).outcome, desk.read) == ("same", [])
    assert [request.messages[0].text for request in model.requests] == ["main:0:1", "main:1:2"]


def test_a_steering_message_comes_when_it_came(desk):
    later, model = [], follower()

    @tool(read_only=True)
    async def slow() -> str:
        later.append(asyncio.create_task(agent.arun(plan(), thread="t", if_busy="steer")))
        while len(desk.store.runs()) < 2:
            await asyncio.sleep(0.01)
        return "ok"

    async def main():
        return await agent.arun(plan(call("slow"), REFUND), thread="t"), await later[0]

    agent = desk.agent(None, slow, store=desk.store)
    assert backtest(desk.agent(model, slow), asyncio.run(main())).outcomes == {"same": 2}
    assert [request.messages[-1].text for request in model.requests] == [
        plan(call("slow"), REFUND),
        plan(),
    ]


def test_runs_of_format_2_are_backtested():
    shutil.copy(SAMPLES / "runs.db", "old.db")
    bank = Outside()
    with open_store("old.db") as store:
        subjects = {
            "clerk": clerk([], None, bank),
            "trips": trips(bank),
            "bug": payments("bug", bank),
        }
        for name, subject in subjects.items():
            report = backtest(subject, store.runs(graph=name), store=store, reuse_replies=True)
            assert [r.problem for r in report.results if r.outcome != "same"] == []
            assert all(r.actions == r.recorded_actions for r in report.results)
    assert bank.calls == []


@pytest.mark.parametrize(
    ("rounds", "outcome", "problem"),
    [
        ([call("open_page", url="/a")], "same", None),
        ([call("open_page", url="/b")], "changed_actions", 'open_page(url="/b"), recorded "/a"'),
        ([], "changed_actions", 'would not have called open_page(url="/a")'),
    ],
)
@pytest.mark.parametrize("is_answered", [True, False])
@pytest.mark.parametrize("idempotent", [(), ("open_page",)])
def test_a_front_ends_own_tool_is_matched_as_any_other(
    desk, rounds, outcome, problem, is_answered, idempotent
):
    from agentgraph.agent.state import FrontEnd
    from agentgraph.models import ToolSpec

    agent, front_end = (
        desk.agent(follower(answer=results_seen)),
        FrontEnd("", "", "", (ToolSpec("open_page"),), idempotent=idempotent),
    )
    run = desk.record(call("open_page", url="/a"), agent=agent, front_end=front_end)
    if is_answered:
        run = agent.send(run, run.waits[0].event, "It is open.")
        assert run.text == "It is open."
    model = follower(lambda _: json.loads(plan(*rounds)), lambda r: results_seen(r) or "No.")
    model.reply_for(call("spent"))  # so that its calls have other ids, as a real model's do
    [result] = backtest(desk.agent(model), [run]).results
    assert result.outcome == outcome
    assert problem in result.problem if problem else result.passed
