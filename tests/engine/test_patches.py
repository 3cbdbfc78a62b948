import copy
import json
from dataclasses import dataclass
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from agentgraph import END, Graph, State, node
from agentgraph.models import Message
from agentgraph.state.patch import apply, diff
from tests.kit import Box, only, tries


@pytest.mark.parametrize(
    ("before", "after"), [(1, True), (1, 1.0), ([0], [False]), ({"a": 1, "b": 2}, {"b": 2, "a": 1})]
)
def test_changes_that_equality_hides_are_kept(before, after):
    def edit(state):
        state.value, state.items = after, [after]

    state = only(edit).run(Box(value=before, items=[before])).state
    assert repr((state.value, state.items)) == repr((after, [after]))


@pytest.mark.parametrize(
    "grow",
    [
        lambda s, text: s.items.append(text),
        lambda s, text: setattr(s, "items", [*s.items, {"text": text}]),
        lambda s, text: s.items.insert(0, text),
        lambda s, text: s.value["threads"][0]["posts"].append(text),
        lambda s, text: s.value.update(log=s.value["log"] + text),
        lambda s, text: s.value.update({str(s.count): text}),
        lambda s, text: setattr(s, "items", [*s.items[-40:], text]),
    ],
)
def test_the_journal_grows_with_what_was_added(grow, tmp_path):
    def step(state):
        state.count += 1
        grow(state, f"{state.count:1000}")
        return "again" if state.count < 100 else "done"

    run = Graph(Box, {step: {"again": step, "done": END}}).run(
        Box(value={"threads": [{"posts": []}], "log": ""})
    )
    run.store.export(run.id, tmp_path / "run.jsonl")
    assert (tmp_path / "run.jsonl").stat().st_size < 150_000


leaves = st.sampled_from([None, True, False, 0, 1, 1.0, -0.0, 0.0, "", "a", "x" * 90, "x" * 95])


documents = st.recursive(
    leaves,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=15,
)


@given(documents, documents)
def test_a_patch_gives_exactly_the_new_document(old, new):
    patch = json.loads(json.dumps(list(diff(old, new, []))))
    assert json.dumps(apply(copy.deepcopy(old), patch)) == json.dumps(new)


@given(st.lists(st.lists(documents, max_size=4), min_size=1, max_size=5))
def test_each_step_and_the_journal_see_what_the_last_step_wrote(values):
    seen = []

    def step(state):
        seen.append(json.dumps(state.items))
        state.items[:] = copy.deepcopy(values[state.count])
        state.count += 1
        return "again" if state.count < len(values) else "done"

    run = Graph(Box, {step: {"again": step, "done": END}}).run(Box())
    stored = run.store.load(run.id)
    expected = [json.dumps(value) for value in [[], *values]]
    assert seen == expected[:-1]
    assert [json.dumps(stored.state_before(i)["items"]) for i in range(len(expected))] == expected


def test_drafts_share_messages_and_notice_a_replaced_one():
    class Chat(State):
        messages: list[Message] = []

    seen = []

    def look(state):
        seen.append(state.messages[0])
        state.messages.append(Message(role="user", text="added"))

    def edit(state):
        look(state)
        state.messages[1] = Message(role="user", text="edited")

    run = Graph(Chat, {look: edit, edit: END}).run(
        Chat(messages=[Message(role="user", text="first")])
    )
    assert seen[0] is seen[1]
    assert [message.text for message in run.state.messages] == ["first", "edited", "added"]


@pytest.mark.parametrize(
    "edit",
    [
        lambda items: items[3].update(a=True),
        lambda items: items[3].update(a=items[3].pop("a")),
        lambda items: items[3].update(c=items[4].pop("a")),
        lambda items: items[3].update(c=items[3].pop("b")),
    ],
)
def test_an_edit_inside_a_long_list_of_records_is_kept(edit):
    expected = [{"a": 1, "b": 1} for _ in range(20)]
    run = only(lambda state: edit(state.items)).run(Box(items=expected))
    edit(expected)
    assert json.dumps(run.state.items) == json.dumps(expected)


class Note(BaseModel):
    value: Any = 1
    tags: set[str] = {"a"}


@dataclass
class Slip:
    value: Any = 1
    parts: tuple[list[int], ...] = ([0],)


@dataclass(slots=True)
class Card:
    value: Any = 1


class Shelf(State):
    notes: list[Note] = []
    slips: list[Slip] = []
    cards: list[Card] = []


@given(
    st.integers(1, 20),
    st.integers(0, 19),
    documents,
    st.sampled_from(["notes", "slips", "cards", "tags", "parts", "nothing"]),
)
def test_an_edit_inside_any_record_is_kept_and_a_failed_one_is_not(length, place, value, where):
    def filled():
        return Shelf(
            notes=[Note() for _ in range(length)],
            slips=[Slip(parts=([0],)) for _ in range(length)],
            cards=[Card() for _ in range(length)],
        )

    def edit(shelf):
        seen.append(shelf.model_dump_json())
        note, slip, _ = (items[place % length] for items in (shelf.notes, shelf.slips, shelf.cards))
        if where == "tags":
            note.tags.clear()
        elif where == "parts":
            slip.parts[0].append(1)
        elif where != "nothing":
            getattr(shelf, where)[place % length].value = copy.deepcopy(value)
        if len(seen) == 1:
            raise OSError

    seen, expected = [], filled()
    run = only(node(edit, retry=tries(2)), Shelf).run(filled())
    edit(expected)
    assert seen == [filled().model_dump_json()] * 3
    assert run.state.model_dump_json() == expected.model_dump_json()
    assert where != "nothing" or run.steps[0].patch == []
