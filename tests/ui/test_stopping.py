"""What a server has taken on is not lost when it stops."""

import subprocess
import sys
from pathlib import Path

import pytest

from agentgraph import Client, Worker
from agentgraph.targets.target import load_target
from tests.servers import eventually
from tests.ui.test_server import answer, client_for, outcome, stopped

SLOW = """
import os, time
from agentgraph import END, Context, Graph, State

class Got(State):
    answers: list = []

def hold() -> None:
    while not os.path.exists("go"):
        time.sleep(0.01)

async def both(got: Got, ctx: Context[None]) -> None:
    async def one(key):
        answer = await ctx.ask(key, f"Take {key}?", answer=bool)
        await ctx.effect(f"hold {key}", hold)
        return answer

    got.answers = await ctx.gather(*map(one, "ab"))

graph = Graph(Got, {both: END})
"""


def paused(store, by_workers):
    """The run, and a function that does what a worker would."""
    Path("slow.py").write_text(SLOW)
    target = load_target("slow.py")
    if not by_workers:
        return target.run({}, store=store), lambda: None
    id, worker = Client(store).submit(target.subject, {}), Worker(target.subject, store=store)
    worker.serve(once=True)
    return store.load(id), lambda: worker.serve(once=True)


@pytest.mark.parametrize("by_workers", [False, True])
def test_an_answer_that_waits_for_a_busy_run_outlives_the_server(url, store, by_workers):
    run, work = paused(store, by_workers)
    words = [sys.executable, "-m", "agentgraph", "ui", "--store", "runs.db"]
    words += ["--workers"] * by_workers
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as ui:
        try:
            with client_for(ui.stdout.readline().strip()) as client:
                assert outcome(client, answer(client, run, True)) == run.id
                second = {"question": run.questions[1].id, "answer": "false"}
                client.post(f"/api/runs/{run.id}/answer", json=second).raise_for_status()
        finally:
            ui.kill()
            ui.wait()
            Path("go").touch()
    eventually(lambda: work() or store.info(run.id).status == "done")
    assert stopped(store, run.id).state["answers"] == [True, False]
