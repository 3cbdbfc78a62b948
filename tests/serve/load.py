"""A server under load and kills, over real HTTP: python -m tests.serve.load"""

import asyncio
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from agentgraph import Agent, open_store
from agentgraph.models import Message, Reply, ToolCall
from tests.servers import free_ports

TOKEN = "a-token-for-the-load-test"


class Paced:
    """A stand-in for a model. The query is the seconds until its first token, or a line to note."""

    async def generate(self, request, on_text=None):
        last = request.messages[-1]
        if last.role == "user" and last.text.startswith("note"):
            return Reply(
                Message(
                    "assistant",
                    tool_calls=(ToolCall("1", "note", json.dumps({"line": last.text})),),
                )
            )
        seconds = float(last.text) if last.role == "user" else 0.05
        for number in range(20):
            await asyncio.sleep(seconds if number == 0 else min(seconds / 20, 0.05))
            on_text("word ")
        return Reply(Message("assistant", "word " * 20))


def note(line: str) -> str:
    with Path("ledger").open("a") as ledger:
        ledger.write(f"{line}\n")
    time.sleep(0.01)
    return "Noted."


agent = Agent(Paced(), tools=note, name="a")


@contextmanager
def server(folder, port, *options):
    environment = os.environ | {
        "AGENTGRAPH_TOKEN": TOKEN,
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    command = [
        sys.executable,
        "-m",
        "agentgraph",
        "serve",
        *(options or ["tests.serve.load:agent"]),
        "--port",
        str(port),
    ]
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        try:
            assert process.stdout.readline().startswith(b"http")
            yield process
        finally:
            process.kill()


async def lines(port, path, body=None):
    """A bare client, since a full one would take more of the machine than the server does."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    data = json.dumps(body) if body else ""
    head = f"{'POST' if body else 'GET'} {path} HTTP/1.0\r\nAuthorization: Bearer {TOKEN}"
    head += "\r\nContent-Type: application/json"
    try:
        writer.write(f"{head}\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode())
        async for line in reader:
            yield line
    finally:
        writer.close()


async def start(port, text, **body):
    return json.loads([line async for line in lines(port, "/a/runs", {"input": text, **body})][-1])[
        "id"
    ]


async def converse(port, seconds):
    """The seconds that the server added to the first token."""
    began, first, is_done = time.perf_counter(), None, False
    async for line in lines(port, f"/runs/{await start(port, str(seconds))}/events"):
        if first is None and line.startswith(b"event: text"):
            first = time.perf_counter() - began - seconds
        is_done |= b'"status":"done"' in line
    assert is_done
    return first


async def crowd(port, users, turns, seconds, spread):
    async def user(number):
        await asyncio.sleep(spread * number / users)
        return [await converse(port, seconds) for _ in range(turns)]

    return [added for some in await asyncio.gather(*map(user, range(users))) for added in some]


def under_load():
    with (
        tempfile.TemporaryDirectory() as folder,
        server(folder, port := free_ports(1)[0]) as process,
    ):
        watched = psutil.Process(process.pid)

        def measure(name, *load):
            before = sum(watched.cpu_times()[:2])
            added = sorted(asyncio.run(crowd(port, *load)))
            cpu = (sum(watched.cpu_times()[:2]) - before) / len(added)
            print(
                f"{name}: first token +{1000 * statistics.median(added):.0f} ms, "
                f"95% within {1000 * added[len(added) * 95 // 100]:.0f}; "
                f"{1000 * cpu:.1f} ms of CPU a run; {watched.memory_info().rss / 2**20:.0f} MiB"
            )

        measure("Alone", 1, 10, 0.05, 0)
        measure("100 users", 100, 5, 1, 2)
        measure("1,000 runs", 10, 100, 0, 0)
        measure("10,000 more", 10, 1000, 0, 0)
        measure("1,000 open streams", 1000, 1, 30, 20)


def kill_trial(folder, runs, kills):
    """Clients send each request until it is accepted, while the server is killed again and again."""
    port, accepted, chance = free_ports(1)[0], {}, random.Random(1)

    async def send(until):
        async def client(numbers):
            for number in numbers:
                with suppress(OSError, ValueError, LookupError):
                    accepted[number] = await start(port, f"note {number}", key=str(number))

        left = iter([n for n in range(runs) if n not in accepted])
        clients = [asyncio.create_task(client(left)) for _ in range(8)]
        while len(accepted) < until and not all(task.done() for task in clients):
            await asyncio.sleep(0.002)

    for kill in range(1, kills + 1):
        with server(folder, port):
            asyncio.run(send(kill * runs // (kills + 1) + chance.randint(0, 3)))
    with server(folder, port), open_store(Path(folder, ".agentgraph/runs.db")) as store:
        asyncio.run(send(runs))
        while store.runs(status="running", limit=1):
            time.sleep(0.05)
        infos = {info.id: info for info in store.runs()}
    noted, ends = (
        Counter(Path(folder, "ledger").read_text().splitlines()),
        {n: infos[id].status for n, id in accepted.items() if id in infos},
    )
    return {
        "runs": len(infos),
        "lost": runs
        - sum(
            end == "paused" or (end == "done" and f"note {n}" in noted) for n, end in ends.items()
        ),
        "repeated": noted.total() - len(noted),
        "in_doubt": list(ends.values()).count("paused"),
    }


if __name__ == "__main__":
    under_load()
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(kill_trial(scratch, 2000, 30)))
