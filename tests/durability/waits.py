"""Kills and races among waiting runs, in real processes: python -m tests.durability.waits [STORE]

Each order is charged, then thanked if its event came before its deadline, and else refunded.
"""

import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from math import inf
from pathlib import Path

from agentgraph import END, Client, ConflictError, Graph, State, Worker, open_store


class Order(State):
    name: str
    ledger: str
    seconds: float


def note(ledger: str, line: str) -> None:
    with Path(ledger).open("a") as file:
        file.write(f"{line}\n")
    time.sleep(0.002)


async def charge(order, ctx):
    await ctx.effect("note", note, order.ledger, f"{order.name} charge")
    await ctx.sleep("pack", 0.05)


async def await_parcel(order, ctx):
    await ctx.receive("news", str, timeout=order.seconds)


async def thank(order, ctx):
    await ctx.effect("note", note, order.ledger, f"{order.name} thank")


async def refund(order, ctx):
    await ctx.effect("note", note, order.ledger, f"{order.name} refund")


table = {
    charge: await_parcel,
    await_parcel: {None: thank, TimeoutError: refund},
    thank: END,
    refund: END,
}
graph = Graph(Order, table, name="orders")


def spawn(*words, **options):
    command = [sys.executable, "-m", "tests.durability.waits", *map(str, words)]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], **options)


def settle_doubts(store, client, ledger):
    """Answer as a person who looked at the ledger would. Gives how many there were."""
    paused = [store.load(info.id) for info in store.runs(status="paused")]
    for run in paused:
        (doubt,) = run.questions
        took_place = doubt.about["arguments"]["line"] in ledger.read_text().splitlines()
        with suppress(ConflictError):
            client.answer(run.id, {doubt.id: {"result": None} if took_place else "retry"})
    return len(paused)


def kill_trial(location, folder, orders, temporal=None):
    """Two workers are killed in turn while orders come in and events race their deadlines."""
    chance, ledger, counts = random.Random(1), Path(folder, "ledger"), Counter()
    ledger.touch()
    serve = ["serve", location, temporal or ""]
    with open_store(location) as store:
        client, workers = Client(store, temporal), [spawn(*serve) for _ in range(2)]
        sent = {}
        unsent, next_kill, end = {}, time.time() + 1.5, time.time() + 120 + orders
        try:
            while counts["orders"] < orders or len(store.runs(status="done")) < orders:
                assert time.time() < end, "Some runs never finished."
                if counts["orders"] < orders:
                    name = f"order-{counts['orders']}"
                    client.submit(
                        graph, Order(name=name, ledger=str(ledger), seconds=0.5), key=name
                    )
                    unsent[name], counts["orders"] = (
                        time.time() + chance.uniform(0, 1.5),
                        counts["orders"] + 1,
                    )
                for name in [name for name, at in unsent.items() if at < time.time()]:
                    del unsent[name]
                    began = time.time()
                    with suppress(ConflictError):
                        for _ in range(2):
                            client.send(name, "news", "1Z", idempotency_key="once")
                    sent[name] = began, time.time()
                if time.time() > next_kill and counts["orders"] < orders:
                    (victim := workers.pop(0)).kill()
                    victim.wait()
                    workers.append(spawn(*serve))
                    counts["kills"] += 1
                    next_kill = time.time() + chance.uniform(*((2, 4) if temporal else (0.2, 0.6)))
                counts["in_doubt"] += settle_doubts(store, client, ledger)
                time.sleep(0.03)
        finally:
            for worker in workers:
                worker.send_signal(signal.SIGTERM)
                worker.wait()
        lines = Counter(ledger.read_text().splitlines())
        for info in store.runs():
            run = store.load(info.id)
            (wait,) = run.steps[1].questions
            began, ended = sent.get(info.key, (inf, inf))
            counts[outcome := run.path[-1]] += 1
            is_wrong = began > wait.deadline if outcome == "thank" else ended < wait.deadline
            counts["wrong_outcomes"] += is_wrong
            expected = {f"{info.key} charge", f"{info.key} {run.path[-1]}"}
            counts["lost_effects"] += len(expected - lines.keys())
    counts["repeated_effects"] = lines.total() - 2 * orders + counts["lost_effects"]
    return counts


def key_trial(location, folder, rounds):
    """Four processes start each key at once. Gives the runs and the charges."""
    ledger, begin = Path(folder, "keyed"), time.time() + 2
    open_store(location).close()
    starters = [spawn("start", location, ledger, rounds, begin) for _ in range(4)]
    assert [starter.wait() for starter in starters] == [0] * 4
    with open_store(location) as store:
        return {
            "runs": len(store.runs(search="keyed-")),
            "charges": len(ledger.read_text().splitlines()),
        }


def main(verb=None, *words):
    if verb == "serve":
        with open_store(words[0]) as store:
            Worker(graph, store=store, temporal=words[1] or None).serve()
    elif verb == "start":
        location, ledger, rounds, begin = words
        with open_store(location) as store:
            for n in range(int(rounds)):
                time.sleep(max(float(begin) + n * 0.03 - time.time(), 0))
                graph.run(
                    Order(name=str(n), ledger=ledger, seconds=60), key=f"keyed-{n}", store=store
                )
    else:
        with tempfile.TemporaryDirectory() as folder:
            location = verb or f"{folder}/runs.db"
            print(json.dumps(kill_trial(location, folder, 1000, *words)))
            print(json.dumps(key_trial(location, folder, 100)))


if __name__ == "__main__":
    main(*sys.argv[1:])
