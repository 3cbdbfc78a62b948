"""What the model reads of a tool's return value, and of its exit."""

import asyncio
import itertools
import json
import signal
import sqlite3
import sys
import threading
from collections import namedtuple
from dataclasses import dataclass
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentgraph import tool
from agentgraph.models import Image
from agentgraph.testing import call
from tests.agent.agents import agent_for, results
from tests.tools.servers import message_for

Point = namedtuple("Point", "x y")
TABLE = {"columns": ["item", "amount"], "rows": [["lamp", 41]]}


def read(make):
    return json.loads(message_for(tool(lambda: make(), name="get")).text)


def query(sql="select 'lamp' as item, 41 as amount", rows=None):
    database = sqlite3.connect(":memory:")
    database.row_factory = rows
    return database.execute(sql)


@dataclass
class Trip:
    stops: object


class Slotted:
    __slots__ = ("_hidden", "size", "unset")

    def __init__(self):
        self.size, self._hidden = 3, 4


class Pages:
    def __iter__(self):
        yield from "ab"


@pytest.mark.parametrize(
    ("make", "data"),
    [
        (
            lambda: {"n": map(int, "12"), "k": {"a": 1}.keys(), "v": {"a": 1}.values()},
            {"n": [1, 2], "k": ["a"], "v": [1]},
        ),
        (lambda: Trip([Point(1, 2)]), {"stops": [{"x": 1, "y": 2}]}),
        (query, TABLE),
        (partial(query, rows=sqlite3.Row), TABLE),
        (lambda: query(rows=sqlite3.Row).fetchall(), [{"item": "lamp", "amount": 41}]),
        (lambda: query("select 1 as id, 2 as id", sqlite3.Row).fetchone(), [["id", 1], ["id", 2]]),
        (partial(query, "create table t (a)"), {"rowcount": -1}),
        (lambda: {1: "a", "1": "b"}, [["1", "a"], ["1", "b"]]),
        (
            lambda: [Slotted(), Pages(), object(), read],
            [{"size": 3}, ["a", "b"], "<object>", "<function>"],
        ),
        (lambda: ["a pointer at 0x7f00deadbeef"], ["a pointer at 0x7f00deadbeef"]),
    ],
)
def test_values_keep_their_labels_and_give_no_address(make, data):
    assert read(make) == data


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.text('ab"é\n'),
        lambda parts: st.lists(parts) | st.dictionaries(st.text("ab"), parts),
        max_leaves=8,
    )
)
def test_json_data_reads_as_itself(data):
    assert read(lambda: [data]) == [data]


def test_pandas():
    pandas = pytest.importorskip("pandas")
    sales = pandas.DataFrame({"shop": ["quay", "mall", "quay"], "sold": [2, 7, 3]})
    by_shop = {"columns": ["shop", "sold"], "rows": [["mall", 7], ["quay", 5]]}
    assert read(lambda: sales.groupby("shop").sold.sum()) == by_shop
    assert read(lambda: {"a": sales.groupby("shop").sum()}) == {"a": by_shop}
    assert read(lambda: sales.head(1)) == {"columns": ["shop", "sold"], "rows": [["quay", 2]]}
    assert read(lambda: sales.iloc[1])["rows"] == [["shop", "mall"], ["sold", 7]]
    assert read(lambda: sales.shop.value_counts())["rows"] == [["quay", 2], ["mall", 1]]
    assert len(read(lambda: pandas.DataFrame({"n": range(500)}))["rows"]) == 500
    days = pandas.Series(pandas.to_datetime(["2020-01-02", None]), name="day")
    assert read(lambda: days)["rows"] == [["2020-01-02T00:00:00"], ["NaT"]]


def test_numpy():
    numpy = pytest.importorskip("numpy")
    table = numpy.array([("lamp", 41)], dtype=[("item", "U8"), ("amount", "i4")])
    assert read(lambda: [table, table[0]]) == [TABLE, {"item": "lamp", "amount": 41}]
    assert read(lambda: numpy.arange(2000).reshape(2, -1))[1][500] == 1500
    assert read(lambda: {numpy.int64(1): [numpy.float64(0.5), numpy.True_]}) == {"1": [0.5, True]}
    assert read(lambda: numpy.array(["2020-01-02"], "M8[ns]"))[0].startswith("2020-01-02T00")


def test_polars():
    polars = pytest.importorskip("polars")
    frame = polars.DataFrame({"item": ["lamp"], "amount": [41]})
    assert read(lambda: [frame, frame["amount"]]) == [TABLE, [41]]


def test_sqlalchemy():
    sql = pytest.importorskip("sqlalchemy")

    def rows(form):
        connection = sql.create_engine("sqlite://").connect()
        return form(connection.execute(sql.text("select 'lamp' as item, 41 as amount")))

    for form in (lambda r: r, lambda r: r.all(), lambda r: r.mappings()):
        assert read(partial(rows, form)) == [{"item": "lamp", "amount": 41}]


def test_a_cursor_is_read_in_the_thread_that_made_it():
    agent = agent_for([call("get"), "ok"], tool(lambda: query(), name="get"))
    asyncio.run(agent.arun("Go."))
    assert json.loads(results(agent)[0]) == TABLE


def test_generators_run_within_the_call():
    def numbers(texts: list[str]):
        yield from map(int, texts)

    async def later(texts: list[str]):
        for text in texts:
            yield int(text)

    async def never():
        yield await asyncio.Event().wait()

    for fn in (numbers, later):
        assert message_for(fn, texts=["4", "5"]).text == "[4, 5]"
        failed = message_for(fn, texts=["4", "n/a"])
        assert failed.is_error and "n/a" in failed.text
    assert "timed out" in message_for(tool(never, timeout=0.01, read_only=True)).text


def test_an_endless_generator_ends_at_the_limit():
    said = message_for(tool(lambda: itertools.repeat("x" * 100_000), name="get")).text
    assert said.startswith("The call ran, but its result is over the limit of 48 MiB")


def test_what_has_no_text_is_said_to_have_none():
    class Broken:
        def __repr__(self):
            raise RuntimeError

    for value in (threading.Lock(), Broken(), 10**5000):
        message = message_for(tool(lambda: value, name="get"))  # noqa: B023
        assert message.text.endswith("cannot be written as text.") and not message.is_error
    loop = [1]
    loop.append(loop)
    assert read(lambda: loop) == [1, "..."]


def test_an_image_within_data_is_shown_and_not_spelt_out():
    image = Image.from_bytes(b"png")
    message = message_for(tool(lambda: {"chart": image}, name="get"))
    assert (message.text, message.images) == ('{"chart": "[image 1]"}', (image,))


def exits():
    sys.exit(2)


async def exits_later():
    sys.exit("no such file")


def exits_when_done():
    sys.exit(0)


def is_cancelled():
    raise asyncio.CancelledError


async def awaits_a_cancelled_task():
    task = asyncio.create_task(asyncio.sleep(9))
    task.cancel()
    await task


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("fn", "cause", "in_doubt"),
    [
        (exits, "sys.exit(2)", 0),
        (exits_later, "sys.exit('no such file')", 0),
        (exits_when_done, "sys.exit(0)", 1),
        (is_cancelled, "CancelledError", 1),
        (awaits_a_cancelled_task, "CancelledError", 1),
    ],
)
def test_an_exit_or_a_stray_cancellation_is_the_tools_failure(fn, cause, in_doubt, is_async):
    agent = agent_for([call(fn.__name__), "ok"], fn)
    run = asyncio.run(agent.arun("Go.")) if is_async else agent.run("Go.")
    assert (run.status, len(run.in_doubt), agent.messages[-2].is_error) == ("done", in_doubt, True)
    assert cause in results(agent)[0]


def test_a_signal_handlers_exit_still_ends_the_program():
    def work():
        signal.raise_signal(signal.SIGTERM)

    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        with pytest.raises(SystemExit):
            agent_for([call("work"), "ok"], work).run("Go.")
    finally:
        signal.signal(signal.SIGTERM, before)
