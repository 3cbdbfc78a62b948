import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentgraph import END, Graph, State
from agentgraph.models import Message
from agentgraph.state.patch import apply, diff
from tests.kit import Box, only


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
