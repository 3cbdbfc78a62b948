from pathlib import Path
from uuid import uuid4

import pytest
from pydantic import Field

from agentgraph import Agent, ReplayError, State
from agentgraph.testing import Recorder, ScriptedModel, ScriptError, call
from tests.kit import Box, only
from tests.testing.shop import Bank, Order, guarded_add, shop


def recorder(record=False):
    return Recorder(Path("recordings"), "test", record=record)


def test_a_conversation_with_an_approval():
    def talk(recorded, script, second="Sure?"):
        agent = Agent(ScriptedModel(script), tools=guarded_add, approver=None, display="off")
        first = recorded(agent, "1+1?", answers={"add": True})
        return first.output, recorded(agent, second).output, len(agent.messages)

    assert talk(recorder(record=True), [call("add", a=1), "2", "Yes"]) == ("2", "Yes", 6)
    assert talk(recorder(), []) == ("2", "Yes", 6)
    with pytest.raises(ReplayError, match=r'(?s)another input.*\+      "text": "Really\?"'):
        talk(recorder(), [], "Really?")


def test_a_test_that_has_changed_does_not_pass_on_the_old_recording():
    recorder(record=True)(shop, Order(amount=9), deps=Bank(), answers={"ok": True})
    assert recorder()(shop, Order(amount=9), answers={"ok": True}).state.receipt.number == 1
    with pytest.raises(ReplayError, match="another input") as raised:
        recorder()(shop, Order(), answers={"ok": True})
    assert "--record" in raised.value.__notes__[-1]
    with pytest.raises(ScriptError, match="another answer to 'ok'"):
        recorder()(shop, Order(amount=9), answers={"ok": False})
    with pytest.raises(ScriptError, match="'other' was given but never used"):
        recorder()(shop, Order(amount=9), answers={"ok": True, "other": 1})


def test_a_random_default_is_no_other_input():
    class Tagged(State):
        id: str = Field(default_factory=lambda: uuid4().hex)

    graph = only(lambda state: None, Tagged)
    assert recorder(record=True)(graph, Tagged()).state == recorder()(graph, Tagged()).state


def test_a_failure_is_raised_both_times():
    for record in (True, False):
        with pytest.raises(ZeroDivisionError) as raised:
            recorder(record)(only(lambda box: 1 / 0), Box())
        assert raised.value.run.status == "failed"


def test_a_pause_is_returned_both_times():
    for record in (True, False):
        assert recorder(record)(shop, Order(), deps=Bank()).questions[0].key == "ok"


def test_an_input_that_was_taken_out_is_another_input():
    class Cart(State):
        items: list[str] = Field(default_factory=list)

    graph = only(lambda state: None, Cart)
    recorder(record=True)(graph, Cart(items=["tea"]))
    with pytest.raises(ReplayError, match="another input"):
        recorder()(graph, Cart())


def test_a_graphs_field_counts_even_if_agents_have_one_of_its_name():
    class Parcel(State):
        owner: str

    graph = only(lambda state: None, Parcel)
    recorder(record=True)(graph, Parcel(owner="ada"))
    with pytest.raises(ReplayError, match="another input"):
        recorder()(graph, Parcel(owner="bob"))


def test_the_turns_of_a_thread():
    def talk(recorded, script=(), second="Sure?"):
        agent = Agent(ScriptedModel(script), display="off")
        return [recorded(agent, query, thread="ada").output for query in ("1+1?", second)]

    assert talk(recorder(record=True), ["2", "Yes"]) == talk(recorder()) == ["2", "Yes"]
    with pytest.raises(ReplayError, match="another input"):
        talk(recorder(), second="Really?")
