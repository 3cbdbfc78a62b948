"""A turn builds on the one before it: in the store, and in the process that took that one."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentgraph import Agent, Limits, load_run, open_store, tool
from agentgraph.stores import last_turns
from agentgraph.stores.last_turns import finished_turn, forget_turns
from agentgraph.testing import ScriptedModel, call
from tests.servers import eventually


@tool(read_only=True)
def look(number: int) -> str:
    return f"Found {number}. " * 20


def reply(request):
    if request.messages[-1].role == "user":
        return call("look", number=len(request.messages))
    return f"That was {len(request.messages)}. " * 20


def chatter(store, **options):
    model = ScriptedModel(reply)
    return Agent(model, "Be brief.", look, name="chatter", store=store, display="off", **options)


def told(run):
    """All that a run's record says of its states and requests."""
    states = [run.record.top.state_before(index) for index in range(len(run.steps) + 1)]
    return states, [effect.arguments for step in run.steps for effect in step.effects]


@settings(max_examples=10, deadline=None)
@given(takers=st.lists(st.integers(0, 1), min_size=2, max_size=9), has_budget=st.booleans())
def test_a_thread_reads_the_same_whichever_process_takes_each_turn(
    takers, has_budget, tmp_path_factory
):
    path = tmp_path_factory.mktemp("thread") / "runs.db"
    limits = Limits(context_tokens=900 if has_budget else None)
    with ExitStack() as stack:
        *stores, reader = (stack.enter_context(open_store(path)) for _ in range(3))
        agents = [chatter(store, limits=limits) for store in stores]
        runs = [agents[taker].run(f"Ask {n}.", thread="t") for n, taker in enumerate(takers)]

        for run in runs:
            assert told(run) == told(reader.load(run.id)) == told(stores[0].load(run.id))
        asked = [m.text for m in chatter(reader).history("t") if m.role == "user"]
        assert asked == [f"Ask {n}." for n in range(len(takers))]


def test_the_shape_the_prompt_and_old_messages_are_stored_once():
    with open_store() as store:
        agent = chatter(store)
        runs = [agent.run(f"Ask {number}.", thread="t") for number in range(20)]
        journals = [b"".join(store.backend.read(run.id)) for run in runs]

    for text in (b'"guards"', b"Be brief.", b"Ask 0.", b'"parameters"'):
        assert [text in journal for journal in journals] == [True] + [False] * 19
    assert len(journals[-1]) < 1.1 * len(journals[1])


def test_a_later_turn_exports_whole_and_can_be_followed():
    with open_store("runs.db") as store:
        *_, last = (chatter(store).run("Ask.", thread="t") for _ in range(3))
        store.export(last.id, "turn.jsonl")
        assert list(store.follow(last.id)) == last.events

    copy = load_run("turn.jsonl")
    assert (copy.events[0].shape, told(copy)) == (last.events[0].shape, told(last))


def test_editing_a_turns_state_or_events_changes_no_later_turn():
    agent = chatter(open_store())
    first = agent.run("Ask.", thread="t")
    first.state.messages.clear()
    first.steps[0].patch[0]["value"][0]["text"] = "Edited."

    second = agent.run("Again.", thread="t")

    assert len(second.state.messages) == 8
    assert "Edited." not in str(told(second))


def test_a_key_that_another_process_has_used_anew_brings_no_deleted_history():
    with open_store("runs.db") as ours, open_store("runs.db") as theirs:
        chatter(ours).run("Forget this.", thread="t", key="first")
        theirs.delete_thread("t")
        chatter(theirs).run("Keep this.", thread="t", key="first")

        run = chatter(ours).run("Next.", thread="t")

    assert [m.text for m in run.state.messages if m.role == "user"] == ["Keep this.", "Next."]


def test_a_turn_is_at_hand_until_another_process_erases_it():
    with open_store("runs.db") as ours, open_store("runs.db") as theirs:
        agent = chatter(ours)
        for _ in range(3):
            run = agent.run("Forget this.", thread="t", tags={"customer": "ada"})
            assert finished_turn(ours.backend, run.id) is run.record
        theirs.erase(tags={"customer": "ada"})

        assert finished_turn(ours.backend, run.id) is None
        assert "Forget" not in str(told(agent.run("Next.", thread="t")))


def test_an_idle_process_lets_go_of_its_turns(monkeypatch):
    for name, value in {"_KEEP_SECONDS": 0.5, "_SWEEP_SECONDS": 0.05, "_sweeper": None}.items():
        monkeypatch.setattr(last_turns, name, value)
    with open_store("runs.db") as store:
        chatter(store).run("Forget this.", thread="t")
        eventually(lambda: not last_turns._turns[store.backend].records, patience=20)


def test_a_turn_loads_alike_in_a_process_that_took_none(store):
    agent = chatter(store)
    runs = [agent.run(f"Ask {number}.", thread="t") for number in range(5)]
    fork = agent.fork(runs[-1], at=1)
    forget_turns(store.backend)

    assert [told(store.load(run.id)) for run in (*runs, fork)] == list(map(told, (*runs, fork)))


FORKED_IN_MID_SWEEP = """
import os, signal, threading, time
from agentgraph import Agent, open_store
from agentgraph.stores import last_turns
from agentgraph.testing import ScriptedModel

def sweep():
    with last_turns._lock:
        is_sweeping.set()
        time.sleep(0.2)

is_sweeping = threading.Event()
threading.Thread(target=sweep).start()
is_sweeping.wait()
is_parent = os.fork()
signal.alarm(60)
Agent(ScriptedModel(["Fine."]), "Help.", store=open_store(), display="off").run("Hi.", thread="t")
raise SystemExit(is_parent and os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_process_that_is_forked_during_a_sweep_can_take_turns():
    subprocess.run([sys.executable, "-c", FORKED_IN_MID_SWEEP], check=True)
