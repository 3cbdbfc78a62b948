"""Kills among threads, in real processes: python -m tests.durability.threads [STORE]

Four processes each send messages to every thread at once. One that is killed starts again, and sends
all of its messages again under the same keys.
"""

import asyncio
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from agentgraph import Agent, Workspace, open_store
from agentgraph.models.messages import history_problem
from agentgraph.testing import ScriptedModel, call

MODES = ["queue", "queue", "steer", "interrupt"]


async def note(workspace: Workspace, text: str) -> str:
    await asyncio.sleep(0.01)
    workspace.setdefault("notes", []).append(text)
    return "Noted."


async def model(request):
    await asyncio.sleep(0.01)
    last = request.messages[-1]
    return call("note", text=last.text) if last.role == "user" else "Done."


def agent_on(store):
    return Agent(ScriptedModel(model), tools=note, store=store, display="off", approver=None)


async def send_all(store, sender, threads, rounds):
    agent = agent_on(store)

    async def talk(thread):
        for number in range(rounds):
            text = f"{thread} {sender} {number}"
            run = await agent.arun(text, thread=thread, key=text, if_busy=MODES[sender])
            assert run.thread == thread

    await asyncio.gather(*(talk(f"thread-{n}") for n in range(threads)))


def spawn(*words):
    command = [sys.executable, "-m", "tests.durability.threads", "send", *map(str, words)]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2])


def trial(location, threads, rounds, kills):
    chance, counts = random.Random(1), Counter(kills=0)
    with open_store(location) as store:
        senders, total = (
            [spawn(location, n, threads, rounds) for n in range(4)],
            4 * threads * rounds,
        )
        try:
            for kill in range(1, kills + 1):
                while not store.runs(limit=1, offset=kill * total // (kills + 2)) and any(
                    s.poll() is None for s in senders
                ):
                    time.sleep(0.01)
                if alive := [n for n, sender in enumerate(senders) if sender.poll() is None]:
                    senders[n := chance.choice(alive)].kill()
                    senders[n].wait()
                    senders[n] = spawn(location, n, threads, rounds)
                    counts["kills"] += 1
            assert [sender.wait(600) for sender in senders] == [0] * 4
        finally:
            for sender in senders:
                sender.kill()
        agent = agent_on(store)
        for thread in (f"thread-{n}" for n in range(threads)):
            history = agent.history(thread)
            said = Counter(message.text for message in history if message.role == "user")
            sent = {
                f"{thread} {sender} {number}" for sender in range(4) for number in range(rounds)
            }
            last = agent.run(f"{thread} last", thread=thread, if_busy="interrupt")
            notes = last.state.workspace.get("notes", [])
            counts.update(
                messages=len(sent),
                lost=len(sent - said.keys()),
                doubled=said.total() - len(said) + len(notes) - len(set(notes)),
                misplaced=sum(not text.startswith(f"{thread} ") for text in [*said, *notes]),
                unfit_histories=bool(history_problem(history)),
                stuck=last.status not in ("done", "paused"),  # it may ask about a note in doubt
            )
    return dict(counts)


def main(verb=None, *words):
    if verb == "send":
        with open_store(words[0]) as store:
            asyncio.run(send_all(store, *map(int, words[1:])))
    else:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(trial(verb or f"{folder}/runs.db", 200, 5, 20)))


if __name__ == "__main__":
    main(*sys.argv[1:])
