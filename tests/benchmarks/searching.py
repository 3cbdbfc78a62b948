"""Finding a run among 100,000: python -m tests.benchmarks.searching [EMPTY POSTGRESQL URL]

Each run has a key, a tag, a thread, a query of 25 words and an answer of 60, drawn by Zipf's law
from 20,000 made-up words. The rows are put in by SQL, without running a graph for each.
"""

import os
import random
import sqlite3
import sys
import time
from contextlib import chdir, closing
from itertools import accumulate
from tempfile import TemporaryDirectory

from agentgraph import open_store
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


def rows():
    for i in range(1, RUNS + 1):
        names = f"ticket-{i}\nuser/{i}\ntenant=tenant{i % 500}\n"
        words = names + text(25) + "ada.lovelace@example.org\n" * (i == 7)
        yield (
            i,
            words,
            text(60) if i % 100 else "connectionerror: the bank refused the connection\n",
        )


def fill(location):
    runs = f"""
    WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {RUNS})
    INSERT INTO {{}} (id, graph, status, steps, tokens, events, {{}})
    SELECT 'run' || n, 'support', CASE n % 100 WHEN 0 THEN 'failed' ELSE 'done' END, 6, 900, 1, {{}}
    FROM numbers"""
    if "://" not in location:
        with closing(sqlite3.connect(location)) as db, db:
            db.execute(runs.format("runs", "created, updated", "0, 0"))
            db.executemany("INSERT INTO words VALUES (?, '', NULL, ?, ?)", rows())
        return
    import psycopg

    with psycopg.connect(location) as db:
        db.execute(runs.format("agentgraph.runs", "claim", "gen_random_uuid()"))
        statement = "COPY agentgraph.labels (run, words, outcome, subject) FROM STDIN"
        with db.cursor().copy(statement) as copy:
            for row in rows():
                copy.write_row((*row, ""))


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
        "A name, in another order": {"search": "Lovelace, Adá"},
        "Five common words": {"search": " ".join(WORDS[4::-1])},
        "Three words that are seldom together": {"search": " ".join(WORDS[100:103])},
        "Two common words, written as one": {"search": WORDS[1] + WORDS[0]},
        "Common letters in an order that no run has": {"search": "teeteeteete"},
        "Two characters and a common word": {"search": f"qz {WORDS[0]}"},
        "Two characters in no run": {"search": "qz"},
        "Two common characters": {"search": "ee"},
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
        fill(location)
        print(f"Filled in {time.perf_counter() - began:.0f} s. Load: {os.getloadavg()[0]:.1f}.\n")
        if "://" in location:
            sql(location, "VACUUM ANALYZE")  # as the server soon would by itself
        print(table([{name: str(cell) for name, cell in row.items()} for row in searches(store)]))
