"""What a node writes or an effect returns comes back exactly, or is refused by name."""

import subprocess
from collections import defaultdict, deque
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, create_model

from agentgraph import END, Graph, Migration, State, StateError, load_run, open_store
from tests.kit import Box, Outside, answer, only

OSLO = ZoneInfo("Europe/Oslo")
MORNING = datetime(2027, 3, 24, 8, tzinfo=OSLO)


class Change(BaseModel):
    phone: str | None = None
    street: str | None = None


@dataclass
class Visit:
    at: datetime
    changes: list[Change] = field(default_factory=list)


class Slot(NamedTuple):
    at: datetime


def spelt(value):
    """All that can be told of a value."""
    if isinstance(value, Change):
        return value.model_dump(exclude_unset=True)
    if isinstance(value, Visit):
        return repr(value), spelt(value.changes)
    return [spelt(item) for item in value] if type(value) is list else repr(value)


async def pause(state, ctx):
    await ctx.ask("ok", "Go on?", answer=bool)


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (datetime, MORNING),
        (datetime, datetime(2027, 10, 31, 2, 30, fold=1, tzinfo=OSLO)),
        (datetime | None, datetime(2027, 1, 1, tzinfo=timezone(timedelta(hours=1), "CET"))),
        (dict[int, datetime], {3: MORNING}),
        (set[datetime], {MORNING}),
        (Slot, Slot(MORNING)),
        (deque[int], deque([1, 2], maxlen=2)),
        (Change, Change(phone="1")),
        (list[Change], [Change(), Change(street=None)]),
        (Visit, Visit(MORNING, [Change(phone="1")])),
    ],
)
def test_details_survive_every_way_through_the_journal(hint, value):
    names = ["given", "written", "returned", "answered", "from_child"]
    Held = create_model("Held", __base__=State, **dict.fromkeys(names, (hint | None, None)))
    seen = []

    def fetch():
        return value

    fetch.__annotations__["return"] = hint

    async def write(state, ctx):
        state.written, state.returned = value, await ctx.effect("fetch", fetch)
        state.from_child = (
            await ctx.call("child", only(lambda s: None, Held), Held(given=value))
        ).given
        state.answered = await ctx.ask("value", "Which?", answer=hint)

    def read(state):
        seen.append([spelt(getattr(state, name)) for name in names])

    graph = Graph(Held, {write: pause, pause: read, read: END})
    run = answer(graph, graph.run(Held(given=value)), value)
    run.store.export(run.id, "run.jsonl")
    run = answer(graph, load_run("run.jsonl"), True)
    graph.fork(run, at=2)
    graph.replay(run)
    read(run.state)
    read(run.state_before(1))
    assert seen == [[spelt(value)] * 5] * 5


class Changes(State):
    items: list[Change] = []


changes = st.dictionaries(st.sampled_from(["phone", "street"]), st.sampled_from([None, "x"]))
edits = st.tuples(st.sampled_from(["append", "insert", "pop", "set", "replace"]), changes)


def edit(items, how, fields):
    if how in ("append", "insert") or not items:
        items.insert(0 if how == "insert" else len(items), Change(**fields))
    elif how == "pop":
        items.pop(0)
    elif how == "replace":
        items[-1] = Change(**fields)
    else:
        for name, value in fields.items():
            setattr(items[0], name, value)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(edits, min_size=1, max_size=14))
def test_unset_fields_follow_any_edits(script):
    todo, plain, expected = list(script), [], [[]]
    for step in script:
        edit(plain, *step)
        expected.append(spelt(plain))

    def work(state):
        edit(state.items, *todo.pop(0))
        return "more" if todo else None

    graph = Graph(Changes, {work: {"more": work, None: END}})
    run = graph.run(Changes())
    stored = graph.load(run.id)
    assert [spelt(stored.state_before(i).items) for i in range(len(expected))] == expected


def test_a_migration_keeps_the_details_of_what_it_leaves_alone():
    class Two(State):
        at: datetime
        change: Change

    def fill(state):
        state["change"]["street"] = "Elm 1"

    run = only(pause, Two).run(Two(at=MORNING, change=Change()))
    state = answer(only(pause, Two, migrations=[Migration(state=fill)]), run, True).state
    assert (state.at.tzinfo, spelt(state.change)["street"]) == (OSLO, "Elm 1")


class Seasonal(tzinfo):
    def utcoffset(self, when):
        return when and timedelta(hours=1)

    def dst(self, when):
        return None


@pytest.mark.parametrize(
    ("hint", "value", "words"),
    [
        (
            datetime,
            datetime(2027, 1, 1, tzinfo=Seasonal()),
            r"Held.value has the time zone.*ZoneInfo",
        ),
        (dict[datetime, int], {MORNING: 1}, "Held.value has a key with a time zone"),
        (defaultdict[str, int], defaultdict(lambda: 5), "defaultdict whose default is 5"),
    ],
)
def test_what_cannot_be_kept_is_refused(hint, value, words):
    Held = create_model("Held", __base__=State, value=(hint, ...))
    with pytest.raises(StateError, match=words):
        only(lambda state: None, Held).run(Held(value=value))


def test_utc_needs_no_details():
    Held = create_model("Held", __base__=State, at=(datetime, ...))
    assert only(pause, Held).run(Held(at=datetime.now(UTC))).events[0].details is None


class Budget(BaseModel):
    allowed: int
    left: int = 0

    def model_post_init(self, context):
        self.left = self.allowed


def test_an_edit_that_post_init_code_would_undo_is_refused():
    class Top(Budget, State):
        pass

    class Nested(State):
        budget: Budget = Field(default_factory=lambda: Budget(allowed=10))

    def spend(state):
        getattr(state, "budget", state).left -= 4

    def allow(state):
        state.allowed = 20

    with pytest.raises(StateError, match=r"Top.left is set anew"):
        only(spend, Top).run(Top(allowed=10))
    with pytest.raises(StateError, match=r"Nested.budget.left is the int 6"):
        only(spend, Nested).run(Nested())
    assert only(allow, Top).run(Top(allowed=10)).state.left == 20


class Partial(Exception):
    def __init__(self, *args, **attributes):
        super().__init__(*args)
        vars(self).update(attributes)


def handling(error, read):
    async def work(state, ctx):
        try:
            await ctx.effect("call", Outside(error))
        except Exception as caught:
            state.value = repr(read(caught))
        await ctx.ask("ok", "Go on?", answer=bool)

    return only(work)


def translated():
    error = ValueError("outer")
    error.__cause__ = KeyError("inner")
    return error


@pytest.mark.parametrize(
    ("error", "read"),
    [
        (Partial(page_token="p2", prior_auth="PA-1", ids=[7, 9], _at={1: (2, b"3")}), vars),
        (Partial(["a"], {"b": 1}), lambda e: e.args),
        (KeyError("sk-0a1b2c3d4e5f60718293a4b5c6d7e8f9"), lambda e: e.args),
        (
            subprocess.CalledProcessError(2, ["make"], b"", b"\xff quota"),
            lambda e: (e.cmd, e.stderr),
        ),
        (Partial(Decimal("5.10"), due=date(2026, 1, 2), by={"id": [UUID(int=7)]}), vars),
        (Partial(Decimal("5.10"), {timedelta(1, 2), time(3)}, set(), (1,)), lambda e: e.args),
        (Partial(at=datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Oslo"))), vars),
        (translated(), lambda e: e.__cause__),
    ],
)
def test_a_handled_error_is_the_same_after_a_pause(error, read):
    graph = handling(error, read)
    resumed = answer(graph, graph.run(Box()), True).state.value
    assert sorted(resumed) == sorted(repr(read(error)))  # attributes may come in another order


@pytest.mark.parametrize("name", ["client", "api_key"])
def test_an_attribute_that_cannot_be_kept_is_refused_when_it_is_read(name):
    error = Partial(client=object(), api_key="hunter2-hunter2")
    graph = handling(error, lambda e: getattr(e, name, None))
    run = graph.run(Box())
    assert "hunter2" not in repr(run.events)
    with pytest.raises(StateError, match=rf"Partial.{name} is a live object or a secret"):
        answer(graph, run, True)


@dataclass
class Shop:
    dsn: str
    headers: tuple
    settings: Any


def test_data_from_deps_is_journaled_by_name_and_may_be_rotated():
    outside = Outside(None)

    def shop(n):
        return Shop(f"mysql://u:pw{n}@db", (("X", f"tok{n}"),), Change(phone=f"pin{n}"))

    async def work(state, ctx):
        given = [ctx.deps.dsn, ctx.deps.headers, {"to": ctx.deps.settings.phone}, "plain"]
        await ctx.effect("call", outside, given)
        await ctx.ask("ok", "Go on?", answer=bool)

    graph = only(work, deps=Shop)
    run = answer(graph, graph.run(Box(), deps=shop(1), store=open_store()), True, deps=shop(2))
    assert (run.status, len(outside.calls)) == ("done", 1)
    assert run.steps[0].effects[0].arguments == {
        "value": ["<deps.dsn>", "<deps.headers>", {"to": "<deps.settings.phone>"}, "plain"]
    }
