"""Finding a run among 100,000: python -m tests.benchmarks.searching [EMPTY POSTGRESQL URL]

Each run has a key, a tag, a thread, a query of 25 words and an answer of 60, drawn by Zipf's law
from 20,000 made-up words. The rows go through the backend, without running a graph for each.
"""

import os
import random
import sys
import time
from contextlib import chdir
from itertools import accumulate
from tempfile import TemporaryDirectory

from agentgraph import open_store
from agentgraph.stores.base import Labels, Position
from tests.benchmarks.markdown import table
from tests.benchmarks.viewing import timed
from tests.servers import sql

RUNS = 100_000
LETTERS = "eeeeeetttttaaaaooooiiiinnnnssshhhrrrddllccuummwfgypbvk"
rng = random.Random(0)
WORDS = ["".join(rng.choices(LETTERS, k=rng.randint(3, 9))) for _ in range(20_000)]
WEIGHTS = list(accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))


def text(words):
    return " ".join(rng.choices(WORDS, cum_weights=WEIGHTS, k=words)) + "\n"


def fill(backend):
    for i in range(RUNS):
        id, key, tenant, query = f"{i:016x}", f"ticket-{i}", f"tenant{i % 500}", text(25)
        words = f"{key}\nuser/{i}\ntenant={tenant}\n{query}" + "ada.lovelace@example.org" * (i == 7)
        labels = Labels(key, {"tenant": tenant}, f"user/{i}", 1, words, query)
        error = None if i % 100 else "ConnectionError: the bank refused the connection"
        end = Position(
            "failed" if error else "done",
            None,
            6,
            900,
            problem=error,
            outcome=(error or text(60)).lower(),
        )
        backend.release(id, backend.create(id, "support", None, [b"{}"], end, labels))


def searches(store):
    wanted = {
        "An address in one old run": {"search": "Ada.Lovelace@example.org"},
        "A key": {"search": "ticket-31415"},
        "A tag, in 200 runs": {"search": "tenant=tenant417"},
        "An error, in 1,000 runs": {"search": "bank refused"},
        "The commonest word": {"search": WORDS[0]},
        "That word, among the failed": {"search": WORDS[0], "status": "failed"},
        "That word, among the paused (none)": {"search": WORDS[0], "status": "paused"},
        "Text in no run": {"search": "100%_sure"},
        "Common words in an order that no run has": {"search": " ".join(WORDS[4::-1] + WORDS[:1])},
        "Two characters in no run": {"search": "qz"},
        "Two common characters": {"search": "e "},
        "One common letter": {"search": "e"},
    }
    for name, query in wanted.items():
        found = len(store.runs(limit=50, **query))
        yield {
            "Search": name,
            "Rows": found,
            "Time": timed(lambda q=query: store.runs(limit=50, **q)),
        }


if __name__ == "__main__":
    location = sys.argv[1] if sys.argv[1:] else "runs.db"
    with TemporaryDirectory() as scratch, chdir(scratch), open_store(location) as store:
        began = time.perf_counter()
        fill(store.backend)
        print(f"Filled in {time.perf_counter() - began:.0f} s. Load: {os.getloadavg()[0]:.1f}.\n")
        if "://" in location:
            sql(location, "VACUUM ANALYZE")  # as the server soon would by itself
        print(table([{name: str(cell) for name, cell in row.items()} for row in searches(store)]))
