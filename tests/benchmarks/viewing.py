"""How long pictures, pages and the list of runs take at size: python -m tests.benchmarks.viewing"""

import os
import sqlite3
import statistics
import time
from contextlib import chdir, closing
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2

from agentgraph import Agent, open_store
from agentgraph.testing import ScriptedModel, call
from tests.benchmarks.markdown import amount, table
from tests.browser import chromium
from tests.ui.serving import serving
from tests.view import samples

REPEATS = 5
RUNS = 100_000


def timed(work):
    """The median time of `work`."""
    times = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return amount(statistics.median(times), "ms")


def opening_time(browser, url, selector):
    """The median time, in a new tab, from navigation until `selector` is there."""
    times = []
    for _ in range(REPEATS):
        with closing(browser.new_page()) as page:
            began = time.perf_counter()
            page.goto(url)
            page.wait_for_selector(selector)
            times.append(time.perf_counter() - began)
    return amount(statistics.median(times), "ms")


def conversation(rounds):
    """An agent's run of four steps a round, in which every request holds the whole history."""
    script = [call("echo", text=f"Line {i} of a long job.") for i in range(rounds)]
    agent = Agent(ScriptedModel([*script, "Done."]), tools=[samples.echo], display="off")
    return agent.run("Go", max_iterations=rounds + 1)


def long_runs():
    runs = [("Loop", samples.counter.run(samples.Count(until=n))) for n in (1_000, 10_000)]
    runs += [("Agent", conversation(rounds)) for rounds in (250, 2_500)]
    agent = Agent(ScriptedModel(lambda _: "Noted. " * 20), display="off")
    for turn in range(1_000):
        last = agent.run(f"Fact {turn}.", thread="ada")
    return [*runs, ("Turn 1,000 of a thread", last)]


def drawing(browser, runs):
    for name, run in runs:
        run.store.export(run.id, journal := Path(f"{run.id}.jsonl"))
        page = Path("run.html").resolve()
        yield {
            "Run": f"{name}, {len(run.steps):,} steps",
            "Draw SVG": timed(lambda run=run: run.draw("run.svg")),
            "Write page": timed(lambda run=run, page=page: run.draw(page)),
            "Open page": opening_time(browser, page.as_uri(), ".node.current"),
            "Page": amount(page.stat().st_size, "MB"),
            "Journal": amount(journal.stat().st_size, "MB"),
        }


def fill(store):
    """Copy the rows of two real runs, since the list reads no journal and running takes minutes."""
    samples.failed_run(store)
    samples.counter.run(samples.Count(), store=store)
    with closing(sqlite3.connect(store.backend.name)) as db, db:
        names = [row[1] for row in db.execute("PRAGMA table_info(runs)")]
        copied = ", ".join(name for name in names if name not in ("number", "id"))
        db.executemany(
            f"INSERT INTO runs (id, {copied}) SELECT ?, {copied} FROM runs WHERE number = ?",
            ((os.urandom(8).hex(), 2 if i % 100 else 1) for i in range(RUNS - 2)),
        )


def long_list(browser):
    queries = {
        "First page": {},
        "Last page": {"page": RUNS // 50 - 1},
        "By status": {"status": "failed"},
        "By id": {"search": "abcdef"},
        "By status and graph, with no match": {"status": "failed", "graph": "counter"},
    }
    with open_store("runs.db") as store, httpx2.Client(trust_env=False) as client:
        fill(store)
        with serving(store) as url:
            for name, query in queries.items():
                address = httpx2.URL(url).copy_with(path="/api/runs").copy_merge_params(query)
                took = timed(lambda address=address: client.get(address).raise_for_status())
                yield {f"{RUNS:,} runs": name, "Time": took}
            took = opening_time(browser, url, "tbody tr")
            yield {f"{RUNS:,} runs": "Opening the list in Chromium", "Time": took}


if __name__ == "__main__":
    runs = long_runs()
    with TemporaryDirectory() as scratch, chdir(scratch), chromium() as browser:
        print(f"Medians of {REPEATS}, at a load average of {os.getloadavg()[0]:.1f}.\n")
        print(table(list(long_list(browser))), end="\n\n", flush=True)
        print(table(list(drawing(browser, runs))))
