"""One agent for many users."""

import asyncio
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentgraph import (
    Client,
    ConflictError,
    Decision,
    DriftError,
    GraphError,
    Limits,
    Migration,
    ReActAgent,
    StateError,
    Worker,
    open_store,
    tool,
)
from agentgraph.models import Image, Message
from agentgraph.testing import call
from tests.agent.agents import agent_for
from tests.agent.desk import Desk, echo, texts


def test_threads_share_nothing_and_leave_the_agent_as_it_is(store):
    desk = Desk(store, workspace={"paid": 10}, messages=[Message("assistant", "Hello.")])
    desk.agent.run("mine")
    assert (
        desk.say("!tip", tags={"user": "ada"}).output
        == desk.say("!tip", "u").output
        == "re paid 11"
    )
    again = Desk(store).say("!tip")
    assert (again.output, again.thread, again.tags) == ("re paid 12", "t", {"user": "ada"})
    assert desk.history() == [
        "Hello.",
        "!tip",
        "paid 11",
        "re paid 11",
        "!tip",
        "paid 12",
        "re paid 12",
    ]
    assert (texts(desk.agent.messages), desk.agent.workspace) == (
        ["Hello.", "mine", "re mine"],
        {"paid": 10},
    )
    assert [info.thread for info in desk.agent.threads()] == ["t", "u"]
    desk.agent.delete_thread("t")
    assert (desk.history(), [info.thread for info in store.threads()]) == ([], ["u"])


def test_later_turns_do_not_store_a_picture_again():
    desk, sizes = Desk(store := open_store()), []
    for images in [[Image.from_bytes(bytes(range(256)) * 1000)], *[[]] * 25]:
        sizes.append(sum(map(len, store.backend.read(desk.say("hi", images=images).id))))
    assert max(sizes[1:]) < sizes[0] / 10


def test_with_no_store_threads_last_as_long_as_the_agent():
    desk = Desk(None)
    id, question = (run := desk.say("!pay")).id, run.questions[0].id
    del run
    desk.agent.resume(id, {question: True})
    assert (desk.history()[-1], desk.agent.messages) == ("re paid 1", [])


def test_an_always_holds_for_its_thread_alone_and_for_no_fork(store):
    desk = Desk(store)
    run = desk.say("!pay")
    desk.agent.resume(run.id, {run.questions[0].id: Decision(True, permanent=True)})
    second = desk.say("!pay")
    fork = desk.agent.fork(second, at=0)
    assert second.status == "done"
    assert (desk.say("!pay", "u").status, fork.status, fork.thread) == ("paused", "paused", None)
    assert desk.agent.messages == []


def test_an_approval_past_its_deadline_does_not_hold_the_thread():
    desk = Desk(None)
    desk.agent.tools[1] = tool(desk.agent.tools[1], approval_timeout=0.05)
    time.sleep(max(desk.say("!pay").wakes_at - time.time(), 0) + 0.01)
    assert desk.say("!tip").output == "re paid 1"
    assert "nobody approved it in time" in desk.history()[1]


@pytest.mark.parametrize("thread", ["t", None])
def test_a_call_in_doubt_is_not_repeated_in_a_later_turn_without_a_person(thread):
    paid = []

    def pay() -> str:
        paid.append(1)
        if len(paid) == 1:
            raise KeyboardInterrupt
        return "paid"

    agent = agent_for(echo, pay, approver=lambda tool, arguments: True)
    with pytest.raises(KeyboardInterrupt):
        agent.run("!pay", thread=thread)
    agent.run("Hello?", thread=thread)
    run = agent.run("!pay", thread=thread)
    assert ("may or may not" in run.questions[0].prompt, paid) == (True, [1])
    agent.resume(run, {run.questions[0].id: True})
    assert (agent.run("!pay", thread=thread).status, paid) == ("done", [1, 1, 1])


def test_a_key_adds_its_message_once_and_disturbs_nothing(store):
    desk = Desk(store)
    run = desk.say("!pay", key="m1")
    assert desk.say("!pay", key="m1", if_busy="interrupt").questions[0].id == run.questions[0].id
    with pytest.raises(ConflictError, match="thread"):
        desk.say("!pay", "u", key="m1")


def test_unnamed_agents_do_not_share_a_key():
    store = open_store()
    agent_for("Salut.", store=store, system_prompt="French.").run("Hi.", key="m1")
    with pytest.raises(ConflictError, match="prompt"):
        agent_for("Hallo.", store=store, system_prompt="German.").run("Hi.", key="m1")


def test_many_callers_at_once_lose_nothing(store):
    agent = agent_for(echo, store=store)

    async def stream(text):
        return [event async for event in agent.astream(text, thread="t")]

    async def main():
        await asyncio.gather(
            *(agent.arun(str(n), thread="t") if n % 2 else stream(str(n)) for n in range(12))
        )

    asyncio.run(main())
    history = texts(agent.history("t"))
    assert sorted(map(int, history[::2])) == list(range(12))
    assert history[1::2] == [f"re {text}" for text in history[::2]]


def test_workers_take_a_threads_turns_in_order(store):
    desk = Desk(store)
    for text in ("!tip", "two", "!tip"):
        Client(store).submit(desk.agent, text, thread="t")
    Worker(desk.agent, store=store).serve(once=True)
    assert desk.history() == [
        "!tip",
        "paid 1",
        "re paid 1",
        "two",
        "re two",
        "!tip",
        "paid 2",
        "re paid 2",
    ]


def test_a_thread_outlives_a_failure_and_a_deploy(store):
    with pytest.raises(ZeroDivisionError):
        agent_for(ZeroDivisionError, store=store, name="old").run("one", thread="t")
    script = ["Hm.", call("finalAnswer"), "Yes."]
    react = agent_for(script, (), ReActAgent, store=store, name="old")
    assert react.run("two", thread="t").output == "Yes."
    assert texts(react.history("t"))[:2] == ["one", "two"]


def test_a_long_thread_carries_only_its_window_and_keeps_all_its_history():
    agent = agent_for(lambda request: "word " * 400, limits=Limits(context_tokens=6000))
    runs = [agent.run(f"q{n}", thread="t") for n in range(60)]
    assert texts(agent.history("t"), "user") == [f"q{n}" for n in range(60)]
    assert max(len(run.state.messages) for run in runs) < 30
    assert any(run.parent for run in runs)
    assert "left out" in agent.model.requests[-1].messages[0].text


@settings(max_examples=60)
@given(
    st.lists(
        st.sampled_from(["say", "!pay", "!tip", "yes", "no", "interrupt", "fail"]), max_size=12
    )
)
def test_any_conversation_is_whole_and_fit_for_a_provider(moves):
    desk, said = Desk(open_store(), limits=Limits(context_tokens=500)), []
    for number, move in enumerate(moves):
        if move in ("yes", "no"):
            for info in desk.store.runs(status="paused"):
                desk.agent.resume(
                    info.id, {desk.store.load(info.id).questions[0].id: move == "yes"}
                )
            continue
        said.append(move if move[0] == "!" else f"{number} " * 100)
        if move == "fail":
            with pytest.raises(ZeroDivisionError):
                agent_for(ZeroDivisionError, store=desk.store, name="desk").run(
                    said[-1], thread="t"
                )
        else:
            desk.say(said[-1], if_busy="interrupt" if move == "interrupt" else "queue")
    assert [text for text in desk.history() if text in said] == said
    seen = desk.say("!look", if_busy="interrupt").output
    assert seen == f"re saw { ({'paid': len(desk.paid)} if desk.paid else {}) }"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thread": 42}, "A thread is a string"),
        ({"thread": ""}, "A thread is a string"),
        ({"if_busy": "steer"}, "Pass thread="),
        ({"thread": "t", "if_busy": "wait"}, "Use queue, refuse"),
        ({"thread": "t", "after": "abc"}, "not both"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(GraphError, match=message):
        agent_for(echo).run("Hi.", **options)


def test_threads_cannot_share_a_live_object():
    with pytest.raises(StateError, match="notes"):
        agent_for(echo, workspace={"notes": set()}).run("Hi.", thread="t")


def test_a_thread_is_never_deleted_or_pruned_in_part(store):
    desk = Desk(store)
    first, _ = desk.say("one"), desk.say("two")
    with pytest.raises(ConflictError, match="builds on"):
        store.delete(first.id)
    fork = desk.agent.fork(first, at=0, changes={"messages": [Message("user", "!pay")]})
    desk.say("three")
    assert store.prune(older_than=0) == []
    store.cancel(fork.id)
    assert len(store.prune(older_than=0)) == 4


def test_a_sub_agent_that_was_stopped_halfway_is_not_called_again_unasked():
    paid = []
    tools = [
        tool(lambda: paid.append(1), name="pay"),
        tool(lambda: 0, name="mail", requires_approval="always"),
    ]
    inner = agent_for([call("pay"), call("mail")], tools, name="inner")
    lead = agent_for([call("inner", query="Go.")] * 2, inner, approver=None)
    lead.run("Go.", thread="t")
    assert (lead.run("Again.", thread="t", if_busy="interrupt").status, paid) == ("paused", [1])
    assert "- pay({})" in lead.history("t")[2].text


def test_a_denied_call_is_not_said_to_be_waiting():
    agent = agent_for([[call("pay"), call("pay")]], Desk(None).agent.tools, approver=None)
    run = agent.run("Go.", thread="t")
    agent.resume(run, {run.questions[0].id: False})
    assert ["denied" in text for text in texts(agent.history("t"), "tool")] == [True, False]


def test_turns_beside_an_open_one_do_not_summarize_all_anew():
    desk = Desk(None, limits=Limits(context_tokens=800, summarize=True))
    desk.say("!pay")
    calls = [sum(len(step.effects) for step in desk.say("word " * 80).steps) for _ in range(25)]
    assert max(calls) <= 3


def test_a_named_agents_thread_outlives_a_new_prompt(store):
    for prompt in ("Be brief.", "Be kind."):
        agent = agent_for(echo, store=store, system_prompt=prompt, name="a")
        agent.run("Hi.", thread="ada")
    assert len(agent.history("ada")) == 4


def test_a_thread_belongs_to_the_agent_that_began_it(store):
    owner, other = (agent_for(echo, store=store, name=name) for name in ("payroll", "shop"))
    owner.run("My salary is 5.", thread="ada")
    for trespass in (
        lambda: other.run("Hello.", thread="ada", if_busy="interrupt"),
        lambda: other.history("ada"),
        lambda: other.delete_thread("ada"),
    ):
        with pytest.raises(DriftError, match=r"Migration\(renamed_from='payroll'\)"):
            trespass()
    assert (other.model.requests, len(owner.history("ada"))) == ([], 2)
    heir = agent_for(
        echo, store=store, name="Agent", migrations=[Migration(renamed_from="payroll")]
    )
    heir.run("Hello.", thread="ada")
    assert len(heir.history("ada")) == 4
    assert len(heir.delete_thread("ada")) == 2


def test_an_agents_verbs_take_a_store_as_a_graphs_do(tmp_path):
    desk = Desk(None)
    with open_store(tmp_path / "runs.db") as store:
        run = desk.say("!pay", store=store)
        assert [info.id for info in desk.agent.threads(store=store)] == [run.id]
        desk.agent.resume(run.id, {run.questions[0].id: True}, store=store)
        assert texts(desk.agent.history("t", store=store))[-1] == "re paid 1"
        desk.agent.run("one", store=store)
        assert desk.agent.run("two", store=store).parent
        assert len(store.runs()) == 3
    assert texts(desk.agent.run("three").state.messages, "user") == ["one", "two", "three"]
    assert desk.agent.history("t") == []
