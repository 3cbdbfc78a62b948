"""Kill real processes and race real approvals, then count what happened twice or got lost.

python -m tests.durability.trials    # the full trials; the tests run short ones
"""

import json
import multiprocessing
import os
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from agentgraph import Agent, ConflictError, StoreError, open_store, tool
from agentgraph.testing import ScriptedModel, call

PAYMENTS = 12
PATIENCE = 120
processes = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
if os.name == "posix":
    processes.set_forkserver_preload(
        [
            "agentgraph.agent",
            "agentgraph.testing",
            "agentgraph.stores.sqlite",
            "networkx",
            "jsonschema",
        ]
    )


def note(path, line):
    with path.open("a") as file:
        file.write(f"{line}\n")


def lines(path):
    return path.read_text().split() if path.exists() else []


def payer(folder, name, store, payments, approval="never"):
    """An agent whose one tool is not idempotent: each call adds a line to a ledger."""

    @tool(requires_approval=approval)
    def pay(number: int) -> str:
        time.sleep(0.001)
        note(folder / f"{name}.ledger", number)
        time.sleep(0.001)
        return f"paid {number}"

    def model(request):
        paid = sum(message.role == "tool" for message in request.messages)
        note(folder / f"{name}.asked", paid)
        return call("pay", number=paid) if paid < payments else "All paid."

    return Agent(
        ScriptedModel(model), tools=pay, store=store, display="off", approver=None, name=name
    )


def advance(folder, name, ready):
    """Take the run on from wherever it is, as an operator would after a crash."""
    with open_store(folder / "runs.db") as store:
        agent = payer(folder, name, store, PAYMENTS)
        ready.send(True)
        found = store.runs(graph=name)
        run = agent.load(found[0].id) if found else agent.run("Pay.")
        while run.status != "done":
            if run.status == "paused":
                (doubt,) = run.questions
                number = doubt.about["arguments"]["arguments"]["number"]
                was_paid = str(number) in lines(folder / f"{name}.ledger")
                run = agent.resume(
                    run.id, {doubt.id: {"result": f"paid {number}"} if was_paid else "retry"}
                )
            else:
                run = agent.recover(run.id)


def kill_trial(folder, kills, seed=0):
    """SIGKILL a process at a random instant until `kills` have hit, over as many runs as it takes."""
    chance, counts = (
        random.Random(seed),
        Counter(kills=0, repeated_effects=0, lost_steps=0, unreadable_runs=0),
    )
    while counts["kills"] < kills:
        counts["runs"] += 1
        name, seen, unanswered = f"run{counts['runs']}", [], 0
        while True:
            ours, theirs = processes.Pipe()
            process = processes.Process(target=advance, args=(folder, name, theirs))
            process.start()
            assert ours.poll(PATIENCE)
            process.join(chance.uniform(0, 0.09) if counts["kills"] < kills else PATIENCE)
            process.kill()
            process.join()
            assert process.exitcode <= 0, "the process failed by itself"
            try:
                with open_store(folder / "runs.db") as store:
                    run = next((store.load(info.id) for info in store.runs(graph=name)), None)
            except StoreError:
                counts["unreadable_runs"] += 1
                break
            events = run.events if run else []
            counts["lost_steps"] += events[: len(seen)] != seen
            seen, is_done = events, run and run.status == "done"
            # Only the one model call that a kill cut off may be made again.
            replies = sum(e.kind == "effect_finished" and e.key == "model" for e in events)
            before, unanswered = unanswered, len(lines(folder / f"{name}.asked")) - replies
            counts["repeated_effects"] += max(0, unanswered - before - (not is_done))
            if is_done:
                _audit(folder, name, run, counts)
                break
            counts["kills"] += 1
    return counts


def _audit(folder, name, run, counts):
    ledger = lines(folder / f"{name}.ledger")
    results = [message["text"] for message in run.state["messages"] if message["role"] == "tool"]
    counts["repeated_effects"] += len(ledger) - len(set(ledger))
    counts["lost_steps"] += PAYMENTS - len(set(ledger))
    counts["lost_steps"] += results != [f"paid {number}" for number in range(PAYMENTS)]
    counts["in_doubt"] += sum(len(step.questions) for step in run.steps)
    finishes = sum(e.kind == "effect_finished" and e.key == "model" for e in run.events)
    counts["repeated_effects"] += finishes - PAYMENTS - 1


def approve_all(folder, paused, barrier, outcomes):
    with open_store(folder / "runs.db") as store:
        for name, run_id, question in paused:
            agent = payer(folder, name, store, 1, "always")
            barrier.wait(PATIENCE)
            try:
                outcomes.put(agent.resume(run_id, {question: True}).status)
            except ConflictError:
                outcomes.put("conflict")


def race_trial(folder, rounds, racers=4):
    """In each round, separate processes approve one call at the same moment."""
    with open_store(folder / "runs.db") as store:
        runs = {
            f"race{i}": payer(folder, f"race{i}", store, 1, "always").run("Pay.")
            for i in range(rounds)
        }
    paused = [(name, run.id, run.questions[0].id) for name, run in runs.items()]
    barrier, outcomes = processes.Barrier(racers), processes.Queue()
    workers = [
        processes.Process(target=approve_all, args=(folder, paused, barrier, outcomes))
        for _ in range(racers)
    ]
    for worker in workers:
        worker.start()
    counts = Counter(outcomes.get(timeout=PATIENCE) for _ in range(rounds * racers))
    for worker in workers:
        worker.join()
    counts["rounds_with_one_effect"] = sum(
        lines(folder / f"{name}.ledger") == ["0"] for name in runs
    )
    return counts


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(kill_trial(Path(scratch), 200)))
        print(json.dumps(race_trial(Path(scratch), 100)))
