"""Workers take turns between callers and threads, however long the backlog is."""

import asyncio
import threading
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentgraph import Agent, Client, Worker, open_store
from agentgraph.distributed.fair_queue import FairQueue
from agentgraph.stores.base import Labels, Position
from agentgraph.testing import ScriptedModel
from tests.distributed.fleet import serving
from tests.servers import PATIENCE, Temporal, eventually, sql

ONE_PARTITION = [f"matching.numTaskqueue{way}Partitions=1" for way in ("Read", "Write")]
QUEUED, DONE = Position("running", "a", 0, 0, scheduled=True), Position("done", None, 1, 0)


@pytest.fixture(params=[":memory:", "runs.db", "postgres"])
def store(request):
    location = request.getfixturevalue("database") if request.param == "postgres" else request.param
    with open_store(location) as store:
        yield store


def listener(store):
    heard = []
    model = ScriptedModel(lambda request: heard.append(request.messages[-1].text) or "ok")
    return Agent(model, name="a", store=store, display="off"), heard


@pytest.mark.parametrize("concurrency", [1, 5])
@pytest.mark.parametrize(
    "ada",
    [
        lambda n: {"thread": "ada"},
        lambda n: {"thread": f"ada {n}", "tags": {"caller": "ada"}},
        lambda n: {"tags": {"caller": "ada"}},
        lambda n: {},
    ],
    ids=["one thread", "many threads", "no thread", "no caller"],
)
def test_one_message_does_not_wait_for_anothers_backlog(store, ada, concurrency):
    (agent, heard), client = listener(store), Client(store)
    for n in range(24):
        client.submit(agent, str(n), **ada(n))
    client.submit(agent, "bob", thread="bob", tags={"caller": "bob"})
    Worker(agent, store=store, concurrency=concurrency).serve(once=True)
    assert heard.index("bob") <= 2 * concurrency
    heard.remove("bob")
    assert sorted(heard, key=int) == [str(n) for n in range(24)]
    if concurrency == 1 or "ada" in ada(0).values():
        assert heard == sorted(heard, key=int)


def test_a_callers_threads_take_turns(store):
    (agent, heard), client = listener(store), Client(store)
    for thread in "x" * 12 + "yyy":
        client.submit(agent, thread, thread=thread, tags={"caller": "ada"})
    Worker(agent, store=store, concurrency=1).serve(once=True)
    assert "".join(heard) == "xyxyxy" + "x" * 9


def test_on_temporal_a_line_keeps_its_order_and_only_its_first_turn_polls(database, temporal):
    def reply(request):
        heard.append(text := request.messages[-1].text)
        return asyncio.to_thread(lambda: gate.wait(PATIENCE) and "ok") if text == "0" else "ok"

    heard, gate = [], threading.Event()
    agent = Agent(ScriptedModel(reply), name="a", display="off")
    with open_store(database) as store, serving(database, temporal, agent, concurrency=3):
        client = Client(store, temporal.address)
        ids = [client.submit(agent, str(n), thread="ada") for n in range(6)]
        claims = "SELECT token FROM agentgraph.runs WHERE thread = 'ada' ORDER BY turn"
        try:
            assert client.wait(client.submit(agent, "bob"), timeout=PATIENCE).status == "done"
            eventually(lambda: sql(database, claims)[1][0] > 10)
            assert max(token for (token,) in sql(database, claims)[3:]) < 8
        finally:
            gate.set()
        client.wait(ids[-1], timeout=PATIENCE)
    assert [text for text in heard if text != "bob"] == list("012345")


def test_temporal_takes_turns_between_callers_if_its_fairness_is_on(database, temporal):
    with (
        Temporal("matching.enableFairness=true", *ONE_PARTITION) as fair,
        open_store(database) as store,
    ):
        (agent, heard), client = listener(None), Client(store, fair.address)
        ids = [client.submit(agent, "ada", tags={"caller": "ada"}) for _ in range(30)]
        ids.append(client.submit(agent, "bob", tags={"caller": "bob"}))
        with serving(database, fair, agent, concurrency=1):
            client.wait(ids[-1], timeout=PATIENCE)
    assert heard.index("bob") < 15


def enqueue(backend, runs):
    """Store a run for each caller and thread. Gives each one's id, caller, thread and turn."""
    turns, made = Counter(), []
    for number, (caller, thread) in enumerate(runs):
        id, turns[thread] = f"{number:05}", turns[thread] + 1
        tags, turn = {"caller": caller} if caller else {}, turns[thread] if thread else None
        backend.create(id, "g", None, [b"0"], QUEUED, Labels(None, tags, thread, turn))
        made.append((id, caller, thread, turn))
    return made


def finish(backend, id):
    backend.append(id, backend.claim(id), 1, [b"1"], DONE, False)


def test_a_thread_that_another_worker_has_is_passed_over(store):
    backend = store.backend
    runs = enqueue(backend, [(None, f"t{n % 20:02}") for n in range(200)] + [(None, "z")])
    for id, *_ in runs[:20]:
        backend.claim(id)
    assert [info.thread for info in FairQueue(backend, "g").take(50, [], set())] == ["z"]


def test_a_look_does_the_same_work_for_any_backlog():
    def work_for(backlog):
        with open_store(f"{backlog}.db") as other:
            runs = [("ada", "x"), ("bob", None), (None, "y")] * backlog + [("eve", "z")]
            enqueue(other.backend, runs)
            steps = []
            other.backend._reader.db.set_progress_handler(lambda: steps.append(1), 10)
            assert "z" in [i.thread for i in FairQueue(other.backend, "g").take(4, [], set())]
            return len(steps)

    assert work_for(400) <= 1.1 * work_for(20)


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.sampled_from("abcdefghijkl"), st.integers(0, 3)), max_size=80),
    st.integers(1, 3),
    st.sampled_from([":memory:", "file"]),
)
def test_every_run_is_taken_once_and_a_threads_in_order(tmp_path_factory, plan, slots, kind):
    with open_store(kind if kind != "file" else tmp_path_factory.mktemp("q") / "runs.db") as store:
        runs = enqueue(store.backend, [(c, f"{c}{t}" if t else None) for c, t in plan])
        queue, order = FairQueue(store.backend, "g"), []
        while taken := queue.take(slots, [], set()):
            threads = [info.thread for info in taken if info.thread]
            assert len(taken) <= slots and len(set(threads)) == len(threads)
            for info in taken:
                finish(store.backend, info.id)
            order += taken
    assert sorted(info.id for info in order) == [id for id, *_ in runs]
    for thread in {info.thread for info in order} - {None}:
        turns = [info.turn for info in order if info.thread == thread]
        assert turns == sorted(turns)
