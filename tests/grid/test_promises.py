"""Each promise, through each door, at each depth.

One cell is, for example, `-k "cancel and ai_sdk and hand_off"`. A new door or depth joins `DOORS` or
`DEPTHS`, and is then held to every promise.
"""

import sys
from contextlib import ExitStack
from dataclasses import replace
from itertools import product

import pytest

from agentgraph.testing import call
from tests.grid.depths import CARD, DEAR, DEPTHS, HELLO, Customer
from tests.grid.doors import DOORS, Http, Refused, Turn
from tests.grid.killing import killed

LACKS = {
    "stream": {"send": "There is no stream_send."},
    "inbox": {
        "start": "It acts on runs, and starts none.",
        "replace": "It acts on runs, and starts none.",
    },
    "ag_ui": {
        "send": "The protocol has no events. They go by HTTP.",
        "recover": "Retry replaces the turn.",
        "write past an approval": "A message withdraws its sender's own approval.",
        "cancel from afar": "A turn is stopped by closing its own request.",
    },
    "ai_sdk": {
        "send": "The protocol has no events. They go by HTTP.",
        "recover": "Retry replaces the turn.",
        "write past an approval": "A message withdraws its sender's own approval.",
        "cancel from afar": "A turn is stopped by closing its own request.",
    },
    "own_run": {
        "answer": "A plain tool is one effect, which cannot pause.",
        "send": "A plain tool is one effect, which cannot wait.",
        "recover": "A plain tool is one effect, which cannot go on from its middle.",
    },
    "graph": {
        "thread": "Only an agent has threads.",
        "replace": "Only an agent has turns.",
    },
    ("http", "graph"): {"recover": "A caller may try only an agent's turn again."},
    ("ag_ui", "graph"): {"exist": "One chats with an agent."},
    ("ai_sdk", "graph"): {"exist": "One chats with an agent."},
}
"""The verbs that have no meaning for a door, a depth or a pair of them, and why."""


def needs(*verbs):
    """Run a test in each cell where these verbs have a meaning. The door "sync" is not slow."""
    cells = [
        pytest.param(*cell, marks=() if cell[0] == "sync" else pytest.mark.slow)
        for cell in product(DOORS, DEPTHS)
        if not any(LACKS.get(name, {}).keys() & {"exist", *verbs} for name in (*cell, cell))
    ]
    return pytest.mark.parametrize(("door", "depth"), cells, indirect=["door"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("grid")


@pytest.fixture(scope="module")
def site(folder):
    with Http.serving(folder) as site:
        yield site


@pytest.fixture(scope="module")
def opened():
    with ExitStack() as stack:
        yield {}, stack


@pytest.fixture
def door(request, opened, folder, monkeypatch):
    """Each is opened by its first test, and serves the rest."""
    monkeypatch.setattr(sys, "path", list(sys.path))  # to which a command adds its folder
    doors, stack = opened
    if request.param not in doors:
        doors[request.param] = DOORS[request.param](stack, request, folder)
    return doors[request.param]


@pytest.fixture
def turn_with(door, depth):
    """Makes a new customer's message, for which the clerk plays a script. It is not sent yet."""

    def make(*script, thread="t" if depth == "thread" else None, **options):
        customer = Customer(list(script), **options)
        turn = Turn(depth, customer, customer.query, "k", thread)
        if depth == "thread":
            turn.earlier.append(first := Turn(depth, customer, HELLO, "hello", thread))
            door.start(first)
            assert door.rest(first).status == "done"
        return turn

    return make


def stops(door, turn, status):
    run = door.rest(turn)
    assert run.status == status, run.error
    assert turn.customer.stamps <= 1 + sum(one.text != HELLO for one in turn.earlier)
    for held in turn.customer.holds:
        held.result()  # which raises if the test failed meanwhile
    return run


def asked(door, turn):
    [question] = stops(door, turn, "paused").questions
    return question


def after(turn):
    """The same message again, as the thread's next turn."""
    return replace(turn, key=f"{turn.key}+", earlier=[*turn.earlier, turn])


# Nothing irreversible happens twice unless a person says so.


@needs("start")
def test_no_repeat_of_a_request_that_comes_twice(door, turn_with):
    turn = turn_with(call("pay", amount=5), "Done.")
    door.start(turn)
    first = stops(door, turn, "done")
    door.start(turn)
    assert (stops(door, turn, "done").id, turn.customer.done) == (first.id, [5])


@needs("answer")
def test_no_repeat_of_a_call_in_doubt(door, turn_with):
    turn = turn_with(call("pay", amount=5), call("wire"), call("wire"), "Done.")
    door.start(turn)
    question = asked(door, turn)
    assert turn.customer.done == [5, "wire"]
    door.answer(turn, question, {"result": "Found."} if question.in_doubt else False)
    stops(door, turn, "done")
    assert turn.customer.done == [5, "wire"]


@needs("start", "answer", "thread")
def test_no_repeat_in_a_later_turn_until_a_person_says_so(door, turn_with):
    turn = turn_with(call("wire"), "Done.", thread="t")
    door.start(turn)
    stops(door, turn, "done")
    door.start(second := after(turn))
    asked(door, second)
    assert turn.customer.done == ["wire"]
    turn.customer.is_bank_down = False
    while questions := door.rest(second).questions:  # a graph's tool is asked about too
        door.answer(second, questions[0], "retry" if questions[0].in_doubt else True)
    door.start(third := after(second))
    stops(door, third, "done")
    assert turn.customer.done == ["wire"] * 3


@needs("start", "answer", "thread", "write past an approval")
def test_no_repeat_by_a_message_that_comes_while_a_turn_is_paused(door, turn_with):
    turn = turn_with(call("refund", amount=5), "Done.", thread="t")
    door.start(turn)
    asked(door, turn)
    turn.customer.script[0] = call("pay", amount=5)
    door.start(second := after(turn))
    stops(door, second, "done")
    assert turn.customer.done == []


@needs("recover")
def test_no_repeat_when_a_failed_run_is_recovered(door, turn_with):
    turn = turn_with(call("pay", amount=5), call("pay", amount=6), "Done.", is_audit_down=True)
    door.start(turn)
    assert "audit log is down" in str(stops(door, turn, "failed").error)
    turn.customer.is_audit_down = False
    door.recover(turn)
    stops(door, turn, "done")
    assert turn.customer.done == [5, 6]


@needs("replace")
def test_no_repeat_when_a_turn_is_replaced(door, turn_with):
    turn = turn_with(call("pay", amount=5), "Done.", thread="t")
    door.start(turn)
    first = stops(door, turn, "done")
    door.replace(again := replace(turn, key="again"), turn)
    run = stops(door, again, "paused")
    assert (run.id != first.id, turn.customer.done) == (True, [5])
    assert all("replaced" in question.prompt for question in run.questions)
    if isinstance(door, Http):
        assert "replaced" in door.shown(again)


# A run has one owner.


@needs("answer")
def test_one_owner_whatever_is_asked_while_it_runs(door, turn_with):
    def meanwhile():
        with pytest.raises(Refused):
            door.answer(turn, question, False)
        with pytest.raises(Refused):
            door.recover(turn)

    turn = turn_with(call("refund", amount=5), call("hold"), call("pay", amount=6), "Done.")
    turn.customer.meanwhile = meanwhile
    door.start(turn)
    door.answer(turn, question := asked(door, turn), True)
    stops(door, turn, "done")
    assert (turn.customer.done, len(turn.customer.holds)) == ([5, 6], 1)


# An accepted answer, event or cancel is never lost.


@needs("answer")
def test_an_answer_goes_to_its_own_question_once(door, turn_with):
    turn = turn_with(call("refund", amount=5), call("pay", amount=500), "Done.")
    door.start(turn)
    door.answer(turn, first := asked(door, turn), False)
    second = asked(door, turn)  # which is the rule's
    with pytest.raises(Refused):
        door.answer(turn, first, True)
    assert (turn.customer.done, second.about["arguments"]) == ([], {"amount": 500})
    door.answer(turn, second, True)
    stops(door, turn, "done")
    assert turn.customer.done == [500]


@needs("send")
def test_an_event_is_kept_for_a_busy_run_and_wakes_a_waiting_one(door, turn_with):
    turn = turn_with(call("hold"), call("listen"), call("listen"), "Done.")
    turn.customer.meanwhile = lambda: door.send(turn, "news", 1, "first")
    door.start(turn)
    stops(door, turn, "waiting")
    assert "The news is 1." in turn.customer.sent
    with pytest.raises(Refused):
        door.send(turn, "news", "no number", "bad")
    door.send(turn, "news", 2, "second")
    stops(door, turn, "done")
    assert "The news is 2." in turn.customer.sent


@needs("cancel")
def test_a_cancel_stops_a_busy_run_before_its_next_effect(door, turn_with):
    turn = turn_with(call("hold"), call("pay", amount=5), "Done.")
    turn.customer.meanwhile = lambda: door.cancel(turn)
    door.start(turn)
    stops(door, turn, "cancelled")
    assert turn.customer.done == []


@needs("answer", "cancel")
def test_a_cancel_keeps_a_paused_run_from_being_approved(door, turn_with):
    turn = turn_with(call("refund", amount=5), "Done.")
    door.start(turn)
    question = asked(door, turn)
    door.cancel(turn)
    with pytest.raises(Refused):
        door.answer(turn, question, True)
    stops(door, turn, "cancelled")
    assert turn.customer.done == []


# A rule of middleware holds.


@needs("start")
def test_a_rule_holds_in_all_four_methods(door, turn_with):
    turn = turn_with(call("pay", amount=5000), call("pay", amount=5), "A darn payment.")
    door.start(turn)
    run, customer = stops(door, turn, "done"), turn.customer
    assert customer.done == [5]
    assert all([m.text for m in one.messages].count("RULES") == 1 for one in customer.requests)
    assert "Payments stop at 1,000." in customer.sent and "Paid 5 to ****." in customer.sent
    seen = customer.sent + door.shown(turn) + str(run.state)
    assert CARD not in seen and "darn" not in seen and "RULES" not in str(run.state)
    assert turn.subject.replay(run).state.answer == run.state["answer"]


# Callers are kept apart.


@needs("answer")
def test_callers_are_kept_apart_under_one_key_and_thread(door, turn_with):
    ada, bob = turns = [
        turn_with(call("note"), call("refund", amount=amount), call("note"), "Done.")
        for amount in (5, 6)
    ]
    for turn in turns:
        door.start(turn)
    questions = [asked(door, turn) for turn in turns]
    if isinstance(door, Http):  # the other doors are the operator's, who may do all
        for reach in door.reaches(bob, door.info(ada), questions[0]):
            with pytest.raises(Refused):
                reach()
    for turn, question in zip(turns, questions, strict=True):
        door.answer(turn, question, True)
        stops(door, turn, "done")
    assert (ada.customer.done, bob.customer.done) == ([5], [6])
    for own, other in (turns, turns[::-1]):
        assert str([own.customer.name] * 2) in own.customer.sent
        assert other.customer.name not in own.customer.sent + door.shown(own)


# A ceiling holds.


@needs("start")
def test_a_ceiling_lets_no_model_call_begin(door, turn_with):
    turn = turn_with(*(call("pay", amount=amount) for amount in range(9)), "Done.", usage=DEAR)
    door.start(turn)
    run = stops(door, turn, "failed")
    assert (run.error.name, turn.customer.done) == ("TokenLimitError", [0, 1, 2])
    assert 0.03 <= run.cost < 0.031


# All of that holds when a process is killed.


def stopped_by_the_ceiling(door, turn):
    run = stops(door, turn, "failed")
    assert run.error.name == "TokenLimitError" and 0.03 <= run.cost < 0.031
    assert "Payments stop at 1,000." in turn.customer.sent and CARD not in turn.customer.sent


@needs()
def test_a_kill_in_an_irreversible_call_repeats_nothing_and_frees_nothing(door, turn_with, depth):
    script = [call("pay", amount=5), call("hold")], call("pay", amount=5000)
    turn = turn_with(*script, call("pay", amount=6), call("pay", amount=7), usage=DEAR)
    with killed(door, turn):
        assert turn.customer.done == [5]
        turn.customer.banned = "hold"  # too late, and it must not hide the doubt
    question = asked(door, turn)
    assert question.in_doubt and turn.customer.done == [5]
    door.answer(turn, question, {"result": "Found."})
    if depth == "own_run":  # where the doubt was about the tool, with all of its run
        stops(door, turn, "done")
    else:
        stopped_by_the_ceiling(door, turn)
    assert (turn.customer.done, turn.customer.holds) == ([5] if depth == "own_run" else [5, 6], [])


@needs("answer")
def test_a_kill_after_a_rule_has_passed_a_call_loses_no_answer(door, turn_with):
    turn = turn_with(*(call("pay", amount=amount) for amount in (500, 5000, 6, 7)), usage=DEAR)
    with killed(door, turn):
        assert turn.customer.done == []
    stopped_by_the_ceiling(door, turn)
    assert turn.customer.done == [500, 6]


@needs("send")
def test_a_kill_loses_no_event_and_a_new_rule_stops_what_had_not_begun(door, turn_with):
    turn = turn_with(call("pay", amount=500), call("listen"), "Done.")
    with killed(door, turn):
        door.send(turn, "news", 1, "first")
        turn.customer.banned = "pay"
    stops(door, turn, "done")
    assert "The news is 1." in turn.customer.sent and turn.customer.done == []


@needs("answer", "cancel", "cancel from afar")
def test_a_kill_loses_no_cancel(door, turn_with):
    turn = turn_with(call("pay", amount=500), "Done.")
    with killed(door, turn):
        door.cancel(turn)
    stops(door, turn, "cancelled")
    assert turn.customer.done == []
