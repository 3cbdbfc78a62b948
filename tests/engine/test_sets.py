"""A set is the same set in every process, though each has it in another order."""

import os
import subprocess
import sys
from pathlib import Path

from agentgraph import END, Graph, State, open_store
from tests.kit import answer


class Crawl(State):
    seen: set[str] = set()
    queue: frozenset[str] = frozenset()


def visit(crawl):
    crawl.seen.add(f"page {len(crawl.seen)}")
    crawl.queue = frozenset(f"{page}/next" for page in crawl.seen)
    return "again" if len(crawl.seen) < 20 else "done"


async def confirm(crawl, ctx):
    await ctx.ask("ok", "Finish?", answer=bool)


graph = Graph(Crawl, {visit: {"again": visit, "done": confirm}, confirm: END})


def test_a_run_with_sets_resumes_unchanged_and_replays_in_another_process():
    program = f"from {__name__} import *; graph.run(Crawl(), store=open_store('runs.db'))"
    environment = {"PYTHONHASHSEED": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, "-c", program], env=os.environ | environment, check=True)
    with open_store("runs.db") as store:
        run = answer(graph, store.load(store.find("last").id), True)
    assert "code_changed" not in [event.kind for event in run.events]
    assert graph.replay(run).state == run.state
    assert run.steps[9].patch[0] == {"op": "append", "path": ["seen"], "value": ["page 9"]}
