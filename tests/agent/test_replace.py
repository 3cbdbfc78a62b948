"""Regenerate and Edit: a turn in the place of another never pays twice."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentgraph import (
    END,
    Agent,
    Client,
    ConflictError,
    Context,
    Decision,
    Graph,
    GraphError,
    State,
    open_store,
    tool,
)
from agentgraph.models import Message
from agentgraph.testing import ScriptedModel, call


def obey(request):
    """Calls `name {json}` at the end of a message, and else repeats it."""
    last = request.messages[-1]
    name, brace, rest = last.text.partition(" {")
    if last.role == "user" and brace:
        return call(name.split()[-1], **json.loads("{" + rest))
    return f"re {last.text}"


class Bank:
    def __init__(self, store=None, script=obey, **marks):
        self.paid, self.model = [], ScriptedModel(script)

        def pay(amount: float, memo: str = "") -> str:
            """Pay."""
            self.paid.append(amount)
            return "Paid."

        self.pay, self.store = tool(pay, **marks), store or open_store()
        self.agent = self.agent_with(tools=[self.pay])

    def agent_with(self, **options):
        options = {"name": "bank", "approver": None, "display": "off"} | options
        return Agent(options.pop("model", self.model), store=self.store, **options)

    def say(self, text, **options):
        return self.agent.run(text, thread="t", **options)

    def answer(self, run, answer):
        return self.agent.resume(run.id, {run.questions[0].id: answer})

    def history(self):
        return [message.text for message in self.agent.history("t")]


PAY = 'pay {"amount": 5}'


def test_a_turn_and_the_later_ones_leave_the_history_and_stay_in_the_store(store):
    bank = Bank(store)
    bank.agent = bank.agent_with(messages=[Message("assistant", "Hello.")])
    a, b, c = map(bank.say, "abc")
    bank.say("B", replace=b.id)
    assert bank.history() == ["Hello.", "a", "re a", "B", "re B"]
    with pytest.raises(ConflictError, match="left the history"):
        bank.say("C", replace=c)
    bank.say("A", replace=a)
    bank.say("d")
    assert bank.history() == ["Hello.", "A", "re A", "d", "re d"]
    assert len(store.runs(thread="t")) == 6


def test_the_model_is_told_and_the_same_call_asks_over_replacements_and_later_turns(store):
    bank = Bank(store)
    run = bank.say(PAY)
    for text in ("one", "two"):
        run = bank.say(text, replace=run.id)
        [told] = [message for message in bank.model.requests[-1].messages if "pay" in message.text]
        assert told.role == "tool" and 'pay({"amount": 5}) returned "Paid."' in told.text
    assert bank.say('pay {"amount": 6}').status == "done"
    run = bank.say('pay {"amount": "5.0", "memo": "rent"}')
    assert "replaced" in run.questions[0].prompt
    assert (bank.answer(run, False).status, bank.paid) == ("done", [5, 6])
    assert bank.agent.replay(bank.answer(bank.say(PAY), True)).status == "done"
    assert (bank.say(PAY).status, bank.paid) == ("done", [5, 6, 5, 5])


def test_in_answer_to_the_same_message_other_words_are_the_same_call():
    bank = Bank(
        script=[call("pay", amount=5, memo="rent"), "Ok.", call("pay", amount=5, memo="flat")]
    )
    assert bank.say("Pay.", replace=bank.say("Pay.")).status == "paused"


@pytest.mark.parametrize("as_node", [False, True])
@pytest.mark.parametrize(
    ("then", "now", "status"),
    [
        ({"id": 17, "why": "broken"}, {"id": 17, "why": "it broke"}, "paused"),
        ({"lines": [{"id": 17, "why": "a"}]}, {"lines": [{"id": 17, "why": "b"}, {}]}, "paused"),
        ({}, {}, "paused"),
        ({"id": 17, "why": "broken"}, {"id": 18, "why": "late"}, "done"),
    ],
)
def test_after_an_edit_one_shared_argument_makes_the_same_call(then, now, status, as_node):
    paid = []

    def refund(order: dict) -> str:
        paid.append(order)
        return "Paid."

    async def in_a_node(ctx: Context[None], order: dict) -> str:
        return await ctx.effect("refund", refund, order)

    bank = Bank(script=[call("refund", order=then), "Ok.", call("refund", order=now), "Ok."])
    pay = tool(in_a_node if as_node else refund, name="refund", as_node=as_node)
    bank.agent = bank.agent_with(tools=[pay])
    assert bank.say("My lamp.", replace=bank.say("My lmap.")).status == status
    assert len(paid) == 1 + (status == "done")


def test_the_turn_after_an_edit_asks_only_for_equal_arguments():
    bank = Bank()
    bank.say("hi", replace=bank.say('pay {"amount": 5, "memo": "rent"}'))
    assert bank.say('pay {"amount": 5, "memo": "gas"}').status == "done"


@pytest.mark.parametrize("approval", ["never", "once", lambda amount: False])
def test_no_grant_predicate_or_approver_stands_for_the_person(approval):
    bank = Bank(requires_approval=approval)
    bank.agent.approver = lambda tool, arguments: Decision(True, permanent=True)
    bank.say('pay {"amount": 1}')
    assert (bank.say(PAY, replace=bank.say(PAY)).status, bank.paid) == ("paused", [1, 5])


@pytest.mark.parametrize("mark", ["read_only", "idempotent"])
def test_what_may_be_repeated_asks_nobody(mark):
    bank = Bank(**{mark: True})
    assert bank.say(PAY, replace=bank.say(PAY)).status == "done"


@pytest.mark.parametrize("way", ["sub-agent", "hand-off", "graph", "graph with a key"])
def test_it_holds_at_any_depth(way):
    bank = Bank()

    class Order(State):
        amount: int

    def charge(amount: int, key: str) -> None:
        bank.paid.append(amount)

    async def settle(order: Order, ctx) -> None:
        key = ctx.idempotency_key("charge") if "key" in way else ""
        await ctx.effect("charge", charge, order.amount, key, idempotent=bool(key))

    def pays(request):
        return "Done." if request.messages[-1].text == "Paid." else call("pay", amount=5)

    below = Agent(ScriptedModel(pays), tools=[bank.pay], name="below")
    options, text = {
        "sub-agent": ({"tools": [tool(below)]}, 'below {"query": "Pay."}'),
        "hand-off": ({"handoffs": [below]}, "transfer_to_below {}"),
    }.get(way) or (
        {"tools": [tool(Graph(Order, {settle: END}, name="pay"), description="Pay.")]},
        PAY,
    )
    bank.agent = bank.agent_with(**options)
    run = bank.say(f"Please {text}", replace=bank.say(text))
    assert (run.status, bank.paid) == ("paused", [5])
    run = bank.answer(run, "retry" if "graph" in way else True)
    assert (run.status, bank.paid) == ("done", [5, 5])
    assert bank.agent.replay(run).status == "done"


def test_it_holds_for_the_effects_of_a_tool_that_runs_as_a_node():
    bank = Bank()

    @tool(as_node=True)
    async def settle(amount: int, ctx: Context[None]) -> str:
        """Settle."""
        return await ctx.effect("pay", bank.pay.fn, amount)

    bank.agent = bank.agent_with(tools=[settle, bank.pay])
    run = bank.say('settle {"amount": 5}')
    for text in ('Do settle {"amount": 5}', PAY):
        assert ((run := bank.say(text, replace=run)).status, bank.paid) == ("paused", [5])


def test_a_paused_turn_that_is_replaced_can_no_longer_be_approved():
    bank = Bank(requires_approval="always")
    paused = bank.say(PAY)
    bank.say("No.", replace=paused.id)
    with pytest.raises(ConflictError):
        bank.answer(paused, True)
    assert (bank.history(), bank.paid) == (["No.", "re No."], [])


def test_a_turn_beside_a_paused_one_is_replaced_alone():
    bank = Bank(requires_approval="always")
    paused = bank.say(PAY)
    bank.say("b", replace=bank.say("a"))
    bank.answer(paused, True)
    assert bank.history() == [PAY, "b", "re b", "", "Paid.", "re Paid."]


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_call_under_way_is_waited_for_and_counted(is_cancelled):
    bank, began, go_on = Bank(open_store("runs.db")), threading.Event(), threading.Event()

    def pay(amount: int) -> str:
        """Pay."""
        began.set()
        go_on.wait(30)
        bank.paid.append(amount)
        return "Paid."

    bank.agent = bank.agent_with(tools=[pay])
    with ThreadPoolExecutor() as pool:
        first = pool.submit(bank.say, PAY)
        assert began.wait(30)
        id = Client(bank.store).submit(bank.agent, PAY, thread="t", replace=bank.store.runs()[0].id)
        if is_cancelled:
            bank.store.cancel(id)
        go_on.set()
        assert first.result().status == "cancelled"
    run = bank.say(PAY) if is_cancelled else bank.agent.recover(id)
    assert (run.status, bank.paid) == ("paused", [5])
    assert "withdrawn" in bank.history()[0]
    assert bank.history()[4:6] == [PAY, ""]


def test_a_key_replaces_once_and_a_bad_request_stops_nothing():
    bank = Bank(requires_approval="always")
    first, other = bank.say("a"), bank.agent.run("x", thread="u")
    assert len({bank.say("b", replace=first.id, key="k").id for _ in range(2)}) == 1
    paused = bank.say(PAY)
    for bad in ({"replace": other.id}, {"replace": "none"}, {"replace": paused, "tags": 3}):
        with pytest.raises(GraphError):
            bank.say("c", **bad)
    with pytest.raises(GraphError, match="thread="):
        bank.agent.run("c", replace=first.id)
    with pytest.raises(ConflictError, match="busy"):
        bank.say("c", replace=paused.id, if_busy="refuse")
    assert bank.store.info(paused.id).status == "paused"


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 2), st.none() | st.integers(0, 5)), max_size=6))
def test_no_line_of_edits_repeats_a_withdrawn_payment(steps):
    bank, line, withdrawn = Bank(), [], set()
    for number, (amount, place) in enumerate(steps):
        options = {}
        if line and place is not None:
            line, gone = line[: place % len(line)], line[place % len(line) :]
            options["replace"] = gone[0][0]
            withdrawn |= {paid for _, _, paid in gone}
        run = bank.say(text := f'{number} pay {{"amount": {amount}}}', **options)
        assert (run.status == "paused") == (amount in withdrawn)
        if run.questions:
            bank.answer(run, False)
        line.append((run.id, text, None if amount in withdrawn else amount))
        assert [said for said in bank.history() if said[:1].isdigit()] == [t for _, t, _ in line]


def test_threads_are_listed_by_tags_in_pages_and_show_an_open_approval(store):
    bank = Bank(store, requires_approval="always")
    for thread, user in zip("abcd", ["ada", "bob", "ada", "ada"], strict=True):
        bank.agent.run("hi", thread=thread, tags={"user": user, "tenant": "acme"})
    paused = bank.agent.run(PAY, thread="a")
    bank.agent.run("Well?", thread="a")
    tags = {"user": "ada", "tenant": "acme"}
    assert [info.thread for info in bank.agent.threads(tags=tags)] == ["a", "d", "c"]
    assert [info.thread for info in bank.agent.threads(tags=tags, limit=1, offset=1)] == ["d"]
    assert bank.agent.threads(tags=tags)[0].id == paused.id
    assert bank.agent.threads(tags=tags | {"tenant": "other"}) == []
