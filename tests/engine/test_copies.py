"""A draft's records behave as the committed ones do, however their classes built them."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    RootModel,
    create_model,
    model_validator,
)
from pydantic.dataclasses import dataclass as checked_dataclass

from agentgraph import END, Graph, State, node
from agentgraph.models import Message
from tests.kit import only, tries


@dataclass
class Line:
    quantity: int = 0


def edited(hint, value, edit):
    """The run that applies `edit`, after an attempt that applied it and failed."""
    attempts = []

    def work(state):
        edit(state.value)
        attempts.append(state)
        if len(attempts) == 1:
            raise OSError

    holder = create_model("Holder", __base__=State, value=hint)
    return only(node(work, retry=tries(2)), holder).run(holder(value=value))


@dataclass
class Indexed:
    lines: list[Line]

    def __post_init__(self):
        self.first = self.lines[0]
        self.first.order = self


@dataclass(slots=True)
class Slotted:
    lines: list[Line]
    first: Line | None = None

    def __post_init__(self):
        self.first = self.lines[0]


class Private(BaseModel):
    lines: list[Line]
    _first: Line

    def model_post_init(self, _):
        self._first = self.lines[0]

    @property
    def first(self):
        return self._first


class Validated(BaseModel):
    lines: list[Line]
    first: Line | None = None

    @model_validator(mode="after")
    def link(self):
        self.first = self.lines[0]
        return self


@checked_dataclass
class ValidatedDataclass:
    lines: list[Line]
    first: Line | None = None

    @model_validator(mode="after")
    def link(self):
        self.first = self.lines[0]
        return self


class Informed(BaseModel, validate_default=True):
    lines: list[Line]
    first: Annotated[Line | None, AfterValidator(lambda _, info: info.data["lines"][0])] = None


class Cached(BaseModel):
    lines: list[Line]

    @cached_property
    def first(self):
        return self.lines[0]


@dataclass
class CachedDataclass:
    lines: list[Line]

    @cached_property
    def first(self):
        return self.lines[0]


@pytest.mark.parametrize(
    "kind",
    [Indexed, Slotted, Private, Validated, ValidatedDataclass, Informed, Cached, CachedDataclass],
)
def test_an_edit_through_a_second_reference_is_kept(kind):
    def edit(order):
        order.first.quantity += 1

    hint = Annotated[kind, AfterValidator(lambda order: order.first and order)]
    assert edited(hint, kind(lines=[Line()]), edit).state.value.lines == [Line(1)]


@pytest.mark.parametrize("base", [dict, Exception])
def test_a_dataclass_may_extend_a_built_in_class(base):
    @dataclass
    class Record(base):
        notes: list[str] = field(default_factory=list)

    assert edited(Record, Record(), lambda r: r.notes.append("a")).state.value.notes == ["a"]


def test_a_root_model_gains_no_attributes():
    def edit(numbers):
        numbers.root.append(len(vars(numbers)))

    assert edited(RootModel[list[int]], [], edit).state.value.root == [1]


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")


@pytest.mark.parametrize("length", [1, 20])
def test_an_edit_to_an_extra_field_is_kept_once(length):
    records = [Open(notes=[]) for _ in range(length)]
    run = edited(list[Open], records, lambda records: records[-1].notes.append("a"))
    assert run.state.value[-1].notes == ["a"]


def test_a_key_moved_between_records_is_noticed():
    def edit(records):
        records[1]["a"] = records[0].pop("a")

    run = edited(list[dict[str, Any]], [{"a": 1}, *({} for _ in range(20))], edit)
    assert run.state.value[:2] == [{}, {"a": 1}]


def test_a_set_whose_member_is_swapped_for_an_equal_is_noticed():
    def edit(numbers):
        numbers.clear()
        numbers.add(1.0)

    assert repr(edited(set[int | float], {1}, edit).state.value) == "{1.0}"


class Chat(State):
    messages: list[Message]


def test_a_history_is_validated_and_not_shared_with_the_caller():
    def clear_the_callers(state):
        given.messages.clear()
        assert state.messages == [Message("user", "a")]
        state.messages.append(Message("assistant", "b"))

    given = Chat(messages=[Message("user", "a")])
    assert [m.text for m in only(clear_the_callers, Chat).run(given).state.messages] == ["a", "b"]

    def look(state):
        assert state.messages == [Message("user", "a")]

    only(look, Chat).run({"messages": [{"role": "user", "text": "a"}]})


class Options(BaseModel):
    level: int = 0


def test_a_failed_attempt_marks_no_field_as_set():
    def edit(options):
        seen.append(set(options.model_fields_set))
        options.model_fields_set.add("level")

    seen = []
    edited(Options, Options(), edit)
    assert seen == [set()] * 2


def test_the_next_node_sees_an_appended_item_as_it_was_stored():
    class Order(State):
        lines: list[Line] = []

    def add(state):
        state.lines.append(kept)

    def look(state):
        kept.quantity = 2
        assert state.lines == [Line(1)]

    kept = Line(1)
    Graph(Order, {add: look, look: END}).run(Order())
