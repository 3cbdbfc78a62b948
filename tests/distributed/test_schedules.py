"""Schedules: when they tick, and that a tick starts one run."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from itertools import islice, takewhile
from types import SimpleNamespace
from uuid import uuid4
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import Field

from agentgraph import Agent, GraphError, Schedule, State, StateError, Worker, open_store
from agentgraph.testing import ScriptedModel
from tests.cli.driving import cli, write
from tests.distributed.fleet import serving
from tests.kit import Box, only
from tests.servers import eventually
from tests.stores.test_deleting import just_before

BERLIN = "Europe/Berlin"


def count(box):
    box.count += 1


report = only(count, name="report")
nightly = Schedule(report, "0 3 * * *", Box(), tags={"job": "nightly"})


def at(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.fixture(params=[":memory:", "runs.db", "postgres"])
def store(request):
    location = request.getfixturevalue("database") if request.param == "postgres" else request.param
    with open_store(location) as store:
        yield store


@pytest.fixture
def serve_at(store, monkeypatch):
    """Has a new worker do what is due at a time, and gives the ticks of all stored runs."""

    def serve(now, *schedules):
        clock = SimpleNamespace(time=lambda: at(now))
        monkeypatch.setattr("agentgraph.distributed.schedule.time", clock)
        Worker(store=store, schedules=schedules or [nightly]).serve(once=True)
        return [info.key.partition("@")[2] for info in reversed(store.runs(status="done"))]

    return serve


def test_no_tick_from_before_it_existed_runs_and_after_an_outage_the_last(serve_at, store):
    assert serve_at("2030-01-01T03:00:01Z") == serve_at("2030-01-02T02:59:59Z") == []
    assert (
        serve_at("2030-01-02T03:00Z") == serve_at("2030-01-02T09:00Z") == ["2030-01-02T03:00:00Z"]
    )
    assert serve_at("2031-06-09T02:00Z")[1:] == ["2031-06-08T03:00:00Z"]
    assert len(serve_at("2030-01-05T09:00Z")) == 2  # a worker whose clock is behind
    assert [store.load(i.id).state["count"] for i in store.runs(tags=nightly.tags)] == [1, 1]


def test_a_tick_whose_run_is_gone_does_not_run_again(serve_at, store, monkeypatch):
    serve_at("2030-01-01T00:00Z")
    assert serve_at("2030-01-01T04:00Z") and store.prune(older_than=0)
    assert serve_at("2030-01-01T05:00Z") == []

    def another_runs_it_and_it_is_erased():
        assert serve_at("2030-01-02T04:00Z") and store.erase(tags=nightly.tags)

    just_before(monkeypatch, store, "create", another_runs_it_and_it_is_erased)
    assert serve_at("2030-01-02T04:00Z") == [] == store.runs()


def test_many_workers_start_one_run(serve_at, store):
    serve_at("2030-01-01T00:00Z")
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(serve_at, ["2030-01-01T04:00Z"] * 6))
    assert len(store.runs()) == 1


def test_a_schedule_is_known_by_its_arguments_or_its_name(serve_at):
    class Job(State):
        tenant: str
        nonce: str = Field(default_factory=lambda: uuid4().hex)

    graph = only(lambda job: None, Job, name="jobs")

    def deployed(query):
        agent = Agent(ScriptedModel(lambda _: "ok"), name="digest")
        each = [Schedule(graph, "0 3 * * *", Job(tenant=tenant)) for tenant in "ab"]
        return *each, Schedule(agent, "0 3 * * *", query, name="digest")

    serve_at("2030-01-01T00:00Z", *deployed("Sum up."))
    assert len(serve_at("2030-01-01T04:00Z", *deployed("Sum up, briefly."))) == 3
    assert len(serve_at("2030-01-01T04:00Z", *deployed("Sum up."))) == 3


@pytest.mark.parametrize(
    ("cron", "after", "expected"),
    [
        ("30 2 * * *", "2030-03-30T12:00Z", ["31 03:00+0200", "01 02:30+0200"]),
        ("0,30 2 * * *", "2030-03-30T12:00Z", ["31 03:00+0200", "01 02:00+0200"]),
        ("30 2 * * *", "2030-10-26T12:00Z", ["27 02:30+0200", "28 02:30+0100"]),
        ("30 2 * * *", "2030-10-27T01:15Z", ["28 02:30+0100"]),
        ("0 3 * * *", "2030-10-25T12:00Z", ["26 03:00+0200", "27 03:00+0100"]),
        ("30 * * * *", "2030-03-31T00:00Z", ["31 01:30+0100", "31 03:30+0200"]),
        ("30 * * * *", "2030-10-27T00:00Z", ["27 02:30+0200", "27 02:30+0100", "27 03:30+0100"]),
    ],
)
def test_ticks_across_both_changes_of_the_clocks(cron, after, expected):
    ticks = islice(Schedule(report, cron, Box(), BERLIN).ticks(at(after)), len(expected))
    assert [f"{datetime.fromtimestamp(t, ZoneInfo(BERLIN)):%d %H:%M%z}" for t in ticks] == expected


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("@hourly", "2026-03-04T11:00Z"),
        ("@daily", "2026-03-05T00:00+01:00"),
        (" @Midnight", "2026-03-05T00:00+01:00"),
        ("@weekly", "2026-03-08T00:00+01:00"),
        ("@monthly", "2026-04-01T00:00+02:00"),
        ("@yearly", "2027-01-01T00:00+01:00"),
        ("@annually", "2027-01-01T00:00+01:00"),
    ],
)
def test_a_crontabs_names_are_understood(name, first):
    assert next(Schedule(report, name, Box(), BERLIN).ticks(at("2026-03-04T10:30Z"))) == at(first)


@given(
    st.sampled_from(["30 2 * * *", "0,45 1-3 * * *", "*/20 * * * *", "0 0 * * *", "15 */2 * * *"]),
    st.sampled_from(
        [
            (BERLIN, "2030-03-31T01:00Z"),
            (BERLIN, "2030-10-27T01:00Z"),
            ("America/Santiago", "2030-09-08T04:00Z"),
            ("America/Santiago", "2030-04-07T03:00Z"),
        ]
    ),
    st.integers(-100, 100),
)
def test_the_last_tick_is_the_one_that_a_live_worker_would_have_started(cron, change, minutes):
    schedule, now = Schedule(report, cron, Box(), change[0]), at(change[1]) + 60 * minutes
    live = list(takewhile(lambda tick: tick <= now, schedule.ticks(now - 200_000)))
    assert schedule.last_tick(now - 10**8, now) == live[-1]
    assert schedule.last_tick(live[-1], now) is None


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Schedule(report, "nightly", Box()), "no cron expression"),
        (lambda: Schedule(report, "0 0 31 2 *", Box()), "no cron expression"),
        (lambda: Schedule(report, "@reboot", Box()), "no cron expression"),
        (lambda: Schedule(report, None, Box()), "no cron expression"),
        (lambda: Schedule(report, "0 30 2 * * *", Box(), BERLIN), "twice or never"),
        (lambda: Schedule(report, "0 3 * * *", Box(), "Mars/Base"), "no time zone"),
        (lambda: Schedule(report, "0 3 * * *", {"count": "many"}), "count"),
        (lambda: Schedule(Agent(ScriptedModel(), name="a"), "0 3 * * *", Box()), "a string"),
        (lambda: Worker(store=open_store(), schedules=[nightly] * 2), "twice"),
        (lambda: Worker(store=open_store(), schedules=nightly), "is a list"),
        (
            lambda: Worker(
                only(lambda b: None, name="report"), store=open_store(), schedules=[nightly]
            ),
            "Two targets",
        ),
    ],
)
def test_a_mistake_is_named_at_once(make, message):
    with pytest.raises((GraphError, StateError), match=message):
        make()


@pytest.mark.parametrize("kind", ["sqlite", "temporal"])
def test_two_live_workers_share_the_ticks(kind, request):
    url = "runs.db" if kind == "sqlite" else request.getfixturevalue("database")
    temporal = request.getfixturevalue("temporal") if kind == "temporal" else None
    heard, began = [], time.time()
    options = {"schedules": [Schedule(report, "* * * * * *", Box())], "on_event": heard.append}
    with open_store(url) as store:
        with serving(url, temporal, **options), serving(url, temporal, report, **options):
            eventually(lambda: len(store.runs(status="done")) >= 3)
        ticks = [at(info.key.partition("@")[2]) for info in store.runs()]
        done = store.runs(status="done")
    assert len(set(ticks)) == len(ticks) and min(ticks) > began
    assert sorted(e.run_id for e in heard if e.kind == "run_stopped") == sorted(i.id for i in done)


def test_the_command_takes_schedules_and_logs_with_a_time_and_a_level(monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    write(
        "jobs.py",
        """
        from agentgraph import Schedule
        from tests.kit import Box, only

        graph = only(lambda box: None, name="job")
        often = [Schedule(graph, "* * * * * *", Box())]
        """,
    )
    words = [
        "worker",
        "jobs.py:graph",
        "--schedule",
        "jobs.py:often",
        "--once",
        "--store",
        "runs.db",
    ]
    log = eventually(lambda: "is done" in (text := cli(*words).stderr) and text)
    for line in log.splitlines():
        when, level, _ = line.split(" ", 2)
        assert (datetime.fromisoformat(when).tzinfo is not None, level) == (True, "INFO")
