"""One user's conversation never reaches another, whichever way the agent is called."""

import asyncio
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from pydantic import BaseModel, SecretStr

from agentgraph import (
    Client,
    ConflictError,
    Deps,
    DriftError,
    GraphError,
    Limits,
    Migration,
    Worker,
    Workspace,
    open_store,
    tool,
)
from agentgraph.testing import call
from tests.agent.agents import add, agent_for
from tests.servers import PATIENCE, eventually


@dataclass
class User:
    name: str
    key: str = "first-key-0001"


class Plain:
    def __init__(self, name):
        self.name = name


class Slotted:
    __slots__ = ("name",)


class Heir(Slotted):
    __slots__ = ()

    def __init__(self, name):
        self.name = name


class Token(BaseModel):
    value: SecretStr


def heard(request):
    return " ".join(m.text for m in request.messages if m.role != "assistant")


async def drain(stream):
    return [event async for event in stream]


@pytest.mark.parametrize(
    "make",
    [
        User,
        Plain,
        Heir,
        lambda n: {"user": n},
        lambda n: SimpleNamespace(n=n),
        lambda n: Token(value=n * 9),
    ],
)
def test_an_agent_with_no_thread_takes_equal_deps_and_refuses_others(make):
    agent = agent_for(heard, deps=object)
    first = agent.run("One.", deps=make("ada"))
    assert agent.run("Two.", deps=make("ada")).output == "One. Two."
    bob = make("bob")
    for attempt in (
        lambda: agent.run("Hi.", deps=bob),
        lambda: agent.run("Hi.", deps=bob, after=first),
        lambda: list(agent.stream("Hi.", deps=bob)),
        lambda: asyncio.run(agent.arun("Hi.", deps=bob)),
        lambda: asyncio.run(drain(agent.astream("Hi.", deps=bob))),
    ):
        with pytest.raises(ConflictError, match=r"thread=.*bind"):
            attempt()
    assert (
        agent.bind(bob).run("Hi.").output == agent.run("Hi.", deps=bob, thread="b").output == "Hi."
    )
    assert agent.bind(make("ada")).run("Three.").output == "One. Two. Three."
    agent.reset()
    assert agent.run("Hi.", deps=bob).output == "Hi."


def test_live_objects_count_by_identity():
    with closing(sqlite3.connect(":memory:")) as one, closing(sqlite3.connect(":memory:")) as two:
        agent = agent_for(heard, deps=Plain)
        for _ in range(2):
            agent.run("Hi.", deps=Plain(one))
        with pytest.raises(ConflictError):
            agent.run("Hi.", deps=Plain(two))


def test_deps_that_are_made_from_tags_count_by_those():
    agent = agent_for(heard, deps=User).bind(make=lambda tags: User(tags["user"]))
    agent.run("One.", tags={"user": "ada"})
    assert agent.run("Two.").output == "One. Two."
    with pytest.raises(ConflictError, match="other tags"):
        agent.run("Hi.", tags={"user": "bob"})


def note(workspace: Workspace, text: str) -> str:
    workspace["notes"].append(text)
    return " ".join(workspace["notes"])


def noting(request):
    last = request.messages[-1]
    return call("note", text=last.text) if last.role == "user" else heard(request)


def test_a_reset_leaves_the_workspace_and_so_the_refusal():
    agent = agent_for(noting, note, deps=User, workspace={"notes": []})
    agent.run("Ada's.", deps=User("ada"))
    agent.reset()
    with pytest.raises(ConflictError):
        agent.run("Hi.", deps=User("bob"))


def test_a_paused_run_goes_on_with_a_new_key_but_not_with_another_user():
    gated = tool(add, requires_approval="always")
    agent = agent_for([call("add", a=1, b=2), "3.", "Ok."], gated, deps=User, approver=None)
    run = agent.run("Add.", deps=User("ada"))
    yes = {run.questions[0].id: True}
    with pytest.raises(ConflictError, match="other deps"):
        agent.resume(run.id, yes, deps=User("bob"))
    assert agent.resume(run.id, yes, deps=User("ada", "second-key-0002")).output == "3."
    assert agent.run("Thanks.", deps=User("ada", "second-key-0002")).output == "Ok."


def test_a_queued_run_and_a_sub_agent_start_from_what_the_agent_was_made_with():
    agent = agent_for(noting, note, name="a", workspace={"notes": ["start"]})
    agent.run("private")
    agent.workspace["notes"].append("edited")
    with open_store("runs.db") as store:
        id = Client(store).submit(agent, "hello")
        Worker(agent, store=store).serve(once=True)
        assert agent.load(id, store=store).output == "hello start hello"
    lead = agent_for([call("a", query="hi"), "Ok."], agent)
    assert lead.run("Go.").state.messages[-2].text == "hi start hi"


@pytest.mark.parametrize("second", ["same", "equal", "other", "bound"])
def test_a_steered_message_whose_deps_differ_is_queued(second):
    began, go = threading.Event(), threading.Event()

    def whoami(user: Deps[Plain]) -> str:
        if second == "same":
            user.calls = 1
        began.set()
        go.wait(PATIENCE)
        return user.name

    def model(request):
        return call("whoami") if request.messages[-1].text == "One." else "Ok."

    with open_store("runs.db") as store, ThreadPoolExecutor() as pool:
        agent, ada = agent_for(model, whoami, deps=Plain, store=store), Plain("ada")
        first = pool.submit(agent.run, "One.", thread="t", deps=ada)
        began.wait(PATIENCE)
        deps = {"same": ada, "equal": Plain("ada"), "other": Plain("bob"), "bound": None}[second]
        later = agent.bind(Plain("bob")) if second == "bound" else agent
        two = pool.submit(later.run, "Two.", thread="t", deps=deps, if_busy="steer")
        eventually(lambda: len(store.runs(thread="t")) == 2)
        go.set()
        assert first.result().state.additions == ["Two."] * (second in ("same", "equal"))
        assert two.result().output == "Ok."


@pytest.mark.parametrize(
    "other",
    [
        {"system_prompt": "You sell."},
        {"tools": [note]},
        {"workspace": {"tenant": "b"}},
        {"system_prompt": lambda user: "You sell.", "deps": User},
    ],
)
def test_two_unnamed_agents_share_no_thread(other):
    with open_store("runs.db") as store:
        own = {"system_prompt": lambda user: "You help.", "deps": User} if "deps" in other else {}
        one, again = (agent_for(heard, store=store, **own).bind(User("ada")) for _ in range(2))
        two = agent_for(heard, store=store, **other).bind(User("ada"))
        one.run("One.", thread="t")
        for attempt in (
            lambda: two.run("Hi.", thread="t"),
            lambda: two.history("t"),
            lambda: two.delete_thread("t"),
        ):
            with pytest.raises(DriftError, match="give it name="):
                attempt()
        assert again.run("Two.", thread="t").output.endswith("One. Two.")
        assert (two.threads(), [last.thread for last in one.threads()]) == ([], ["t"])
        heir = agent_for(
            heard, store=store, name="heir", migrations=[Migration(renamed_from="Agent")]
        )
        assert heir.run("Three.", thread="t").output == "One. Two. Three."


def test_an_option_that_would_be_ignored_is_refused():
    agent = agent_for(heard, name="a", deps=User)
    run = agent.run("Hi.", deps=User("ada"))
    for attempt in (
        lambda: agent.load(run, on_event=print),
        lambda: agent.replay(run, display="detailed"),
        lambda: asyncio.run(agent.call(None, "key", "Hi.", on_event=print)),
    ):
        with pytest.raises(TypeError, match="neither on_event nor display"):
            attempt()
    with pytest.raises(GraphError, match="no timeout"):
        tool(add, on_timeout="tell")
    with pytest.raises(GraphError, match="idempotent on its effects"):
        tool(agent, idempotent=True)
    thrifty = agent_for(heard, name="b", limits=Limits(run_tokens=10))
    with pytest.raises(GraphError, match="Give Agent that limit too"):
        agent_for(heard, handoffs=[thrifty])
    lead = agent_for(heard, deps=User, handoffs=[agent.bind(User("bob"))])
    with pytest.raises(GraphError, match="bound to deps of its own"):
        lead.run("Hi.", deps=User("ada"))
    assert lead.run("Hi.", deps=User("bob")).output == "Hi."
