"""The chat turn over HTTP: users who each send a message, read its events to the end, and go on."""

import asyncio
import json
import statistics
import tempfile
import time
from contextlib import ExitStack

import psutil

from tests.benchmarks import job as work
from tests.benchmarks.markdown import amount, number, section, table
from tests.benchmarks.processes import BenchmarkError
from tests.benchmarks.systems.agentgraph import shop_agent
from tests.serve.load import lines, server
from tests.servers import Postgres, free_ports

USERS = 50
TURNS = 20

agent = shop_agent()


async def take_turn(port, thread, turn):
    began, body = time.perf_counter(), {"input": work.shop_question(turn), "thread": thread}
    *_, accepted = [line async for line in lines(port, "/shop/runs", body)]
    events = [line async for line in lines(port, f"/runs/{json.loads(accepted)['id']}/events")]
    said = [json.loads(line[5:]) for line in events if line.startswith(b"data:")]
    text = "".join(item.get("text", "") for item in said)
    if said[-1]["status"] != "done" or text != work.shop_answer(4 * turn + 3):
        raise BenchmarkError(f"Turn {turn} of {thread} got the wrong reply: {said}")
    return time.perf_counter() - began


async def crowd(port, name, users, turns):
    """The seconds that each turn took."""

    async def user(thread):
        return [await take_turn(port, thread, turn) for turn in range(turns)]

    waits = await asyncio.gather(*(user(f"{name}-{number}") for number in range(users)))
    return [seconds for some in waits for seconds in some]


def measure(store, users, turns):
    (port,) = free_ports(1)
    with (
        tempfile.TemporaryDirectory() as folder,
        server(folder, port, f"{__name__}:agent", "--store", store) as process,
    ):
        asyncio.run(crowd(port, "warm-up", users, 1))
        watched = psutil.Process(process.pid)
        cpu, began = sum(watched.cpu_times()[:2]), time.perf_counter()
        waits = asyncio.run(crowd(port, "user", users, turns))
        seconds, cpu = time.perf_counter() - began, sum(watched.cpu_times()[:2]) - cpu
    return {
        "Turns a second": number(len(waits) / seconds),
        "The server's CPU time a turn": amount(cpu / len(waits), "ms"),
        "A turn takes, at the median": amount(statistics.median(waits), "ms"),
    }


def report(settings):
    turns, stores = settings.size(TURNS), {"SQLite": "runs.db"}
    with ExitStack() as stack:
        if Postgres.programs():
            stores["PostgreSQL"] = stack.enter_context(Postgres()).new_database()
        rows = [{"Store": name, **measure(url, USERS, turns)} for name, url in stores.items()]
    return section(f"{USERS} users who each take {turns} chat turns over HTTP", table(rows))
