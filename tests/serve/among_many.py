"""What each route costs in a small store, and in one to which SQL has added 200,000 runs.

    python -m tests.serve.among_many sqlite|postgres

Half of the added runs are "heavy"'s, and none is "light"'s. Each time is the least of several.
"""

import logging
import sqlite3
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from itertools import count

from agentgraph import Agent
from agentgraph.serve import Caller
from agentgraph.testing import ScriptedModel
from tests.kit import only
from tests.serve.serving import serving
from tests.serve.test_chat import body
from tests.servers import Postgres, sql

RUNS, ROUNDS, names = 200_000, 20, count()
_ROWS = f"""
WITH RECURSIVE n (i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i < {RUNS - 1}),
made AS (
    SELECT i, CASE WHEN i % 40 < 20 THEN 'heavy' ELSE 'user' || (i / 40) END AS who,
        i % 20 < 10 AS is_turn FROM n
)
INSERT INTO {{runs}} (id, graph, status, steps, tokens, events, key, caller, thread, turn, {{more}})
SELECT 'f' || i, CASE WHEN is_turn THEN 'agent' WHEN i % 20 = 19 THEN 'other' ELSE 'graph' END,
    CASE i % 20 WHEN 17 THEN 'waiting' WHEN 18 THEN 'failed' ELSE 'done' END, 0, 0, 0, 'key' || i,
    who, CASE WHEN is_turn THEN 'thread' || (i / 20) END, CASE WHEN is_turn THEN i % 20 + 1 END,
    {{values}}
FROM made;
"""
FILL_SQLITE = f"""
{_ROWS.format(runs="runs", more="created, updated", values="1, 1")}
INSERT INTO tags SELECT number, 'caller', caller FROM runs WHERE events = 0;
INSERT INTO tags SELECT number, name, value FROM runs, tags
WHERE events = 0 AND run = (SELECT min(run) FROM tags) AND name <> 'caller';
"""
FILL_POSTGRES = f"""
{_ROWS.format(runs="agentgraph.runs", more="claim", values="gen_random_uuid()")}
INSERT INTO agentgraph.labels
SELECT number, (SELECT tags FROM agentgraph.labels LIMIT 1) || jsonb_build_object('caller', caller),
    '', NULL, '', ''
FROM agentgraph.runs WHERE events = 0
"""


async def work(box, ctx):
    await ctx.ask("ok", "OK?", answer=bool)
    await ctx.receive("news", str)
    await ctx.receive("more", str)


def authenticate(request):
    name = request.headers["authorization"].removeprefix("Bearer ")
    return Caller(name, may_answer=True, may_send=True, may_cancel=True)


def every_route(user, times):
    def ask(label, method, path, json=None, status=None):
        began = time.perf_counter()
        response = user.http.request(method, path, json=json)
        times[label].append(time.perf_counter() - began)
        assert response.status_code == status if status else response.is_success, response.text
        return response

    name = f"n{next(names)}"
    id = ask("start", "POST", "/graph/runs", {"input": {}, "key": name}).json()["id"]
    (question,) = user.stop(id)["questions"]
    ask("show", "GET", f"/runs/{id}")
    ask("show by key", "GET", f"/runs/{name}")
    ask("events", "GET", f"/runs/{id}/events")
    ask("questions", "GET", "/questions")
    ask("answer", "POST", f"/runs/{id}/answers", {question["id"]: True})
    user.stop(id)
    ask("send", "POST", f"/runs/{id}/send/news", "here")
    user.stop(id)
    ask("cancel", "POST", f"/runs/{id}/cancel")
    for text in ("Hi.", "Fail."):
        id = ask("turn", "POST", "/agent/runs", {"input": text, "thread": name}).json()["id"]
        user.stop(id)
    ask("recover", "POST", f"/runs/{id}/recover")
    user.stop(id)
    for protocol in ("ag-ui", "ai-sdk"):
        message = body(protocol, f"{protocol}{name}: Hi.")
        message["id" if protocol == "ai-sdk" else "threadId"] = protocol + name
        ask(protocol, "POST", f"/agent/{protocol}", message)
    ask("threads", "GET", "/agent/threads?limit=3")
    ask("thread", "GET", f"/agent/threads/{name}")
    ask("delete", "DELETE", f"/agent/threads/{name}")
    ask("health", "GET", "/health")


def fill(location):
    if location.startswith("postgres"):
        sql(location, FILL_POSTGRES)
        sql(location, "VACUUM ANALYZE")
    else:
        with closing(sqlite3.connect(location)) as db:
            db.executescript(FILL_SQLITE)


def main(kind):
    logging.disable()
    model = ScriptedModel(lambda r: KeyError if r.messages[-1].text == "Fail." else "Hello.")
    subjects = only(work, name="graph"), Agent(model, name="agent")
    with ExitStack() as stack:
        if kind == "postgres":
            server = stack.enter_context(Postgres())
            places = [server.new_database(), server.new_database()]
        else:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            places = [f"{folder}/small.db", f"{folder}/large.db"]
        small, large = (
            stack.enter_context(serving(*subjects, location=place, authenticate=authenticate))
            for place in places
        )
        every_route(large["light"], defaultdict(list))
        fill(places[1])
        times = {
            user: defaultdict(list) for user in (small["light"], large["light"], large["heavy"])
        }
        for _ in range(ROUNDS):
            for user, own in times.items():
                every_route(user, own)
    print(f"{'':12} small store, then the light and the heavy caller among {RUNS:,} runs")
    for label in times[small["light"]]:
        base, *others = (min(own[label]) for own in times.values())
        print(f"{label:12} {base * 1e3:5.1f} ms", *(f"{other / base:.2f}x" for other in others))


if __name__ == "__main__":
    main(sys.argv[1])
