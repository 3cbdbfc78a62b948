"""What a caller may do and see, over our own routes and over AG-UI."""

import asyncio
import json
import socket
import subprocess
import sys
import threading
import tracemalloc
from contextlib import ExitStack
from dataclasses import replace
from decimal import Decimal
from typing import Any
from urllib.parse import urlsplit

import pytest
from pydantic import BaseModel

from agentgraph import Agent, Client, GraphError, State, open_store, tool
from agentgraph.agent import ask_model, general
from agentgraph.testing import ScriptedModel, call
from tests.agent.agents import add, agent_for
from tests.kit import Box, only
from tests.serve.serving import serving
from tests.serve.test_ag_ui import ASK, resume, talk
from tests.serve.test_streams import text_of
from tests.servers import PATIENCE, eventually

LONG = "12345678901234567.89"


def everyone(**rules):
    from agentgraph.serve import Caller

    return lambda request: Caller(request.headers["authorization"].split()[1], **rules)


def clerk(paid, approval="always"):
    @tool(requires_approval=approval)
    def refund(amount: int) -> str:
        paid.append(amount)
        return f"Paid {amount}."

    def model(request):
        return call("refund", amount=5) if len(request.messages) == 1 else "Fine."

    return agent_for(model, refund, name="a")


def post_text(user, path, text):
    return user.http.post(path, content=text, headers={"Content-Type": "application/json"})


def up_to_100(run, question):
    return question.about["arguments"]["amount"] <= 100


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    """One server for many tests, each of which puts a caller of its own in `callers`."""
    pytest.importorskip("agentgraph.serve", reason="needs the serve extra", exc_type=ImportError)
    paid, callers = [], {}
    with serving(
        clerk(paid, "once"),
        location=str(tmp_path_factory.mktemp("desk") / "runs.db"),
        authenticate=lambda request: callers[request.headers["authorization"].split()[1]],
    ) as site:
        yield site, callers, paid


@pytest.mark.parametrize("route", ["own", "ag-ui"])
@pytest.mark.parametrize(
    ("rules", "answer", "expected"),
    [
        ({"may_answer": True}, {"arguments": {"amount": 9}}, []),
        ({"may_answer": True, "may_edit": True}, {"arguments": {"amount": 9999}}, [9999]),
        ({"may_answer": up_to_100, "may_edit": True}, {"arguments": {"amount": 9}}, [9]),
        ({"may_answer": up_to_100, "may_edit": True}, {"arguments": {"amount": 9999}}, []),
        ({"may_answer": up_to_100, "may_edit": True}, {"arguments": {"amount": "9999"}}, []),
        ({"may_answer": up_to_100}, {"permanent": True}, []),
        ({"may_answer": up_to_100}, {"arguments": None}, [5]),
        ({"may_answer": True}, {"permanent": True}, [5]),
    ],
)
def test_an_answer_cannot_reach_past_the_callers_rule(desk, route, rules, answer, expected):
    from agentgraph.serve import Caller

    site, callers, paid = desk
    name = f"user{len(callers)}"
    callers[name] = Caller(name, **rules)
    paid.clear()
    interrupt = talk(user := site[name], ASK)[-1]["outcome"]["interrupts"][0]["id"]
    id, question = interrupt.split(".")
    if route == "own":
        reply = user.post(f"/runs/{id}/answers", {question: {"approved": True, **answer}})
        assert reply.status_code == (202 if expected else 403)
    else:
        payload = {k.replace("arguments", "editedArgs"): v for k, v in answer.items()}
        resume(user, interrupt, {"approved": True, **payload})
    assert (user.stop(id)["status"], paid) == ("done" if expected else "paused", expected)


def test_a_question_that_is_not_theirs_shows_only_its_id():
    with serving(clerk([])) as site:
        over_ag_ui = talk(ada := site["ada"], ASK | {"content": "Help."})
        [interrupt] = over_ag_ui[-1]["outcome"]["interrupts"]
        id, question = interrupt["id"].split(".")
        view = ada.http.get(f"/runs/{id}").json()
        seen = [over_ag_ui, view, list(ada.events(id)), ada.http.get("/questions").text]
        seen += [ada.post(f"/runs/{id}/answers", {question: "x"}).text]
        seen += [resume(ada, interrupt["id"], {"approved": True})]
        assert [v for v in view["questions"][0].values() if v] == [question]
        assert not any(word in str(seen) for word in ("refund", "amount", "Approve", "Decision"))
        assert "refund" in site["mia"].http.get(f"/runs/{id}").text
        assert ada.post(f"/runs/{id}/cancel").status_code == 202


def test_events_and_cancels_are_off_until_a_rule_allows_them():
    async def wait(state, ctx):
        await ctx.receive("paid", bool)

    def is_adas(run, *_):
        return run.tags["caller"] == "ada"

    for rules, codes in [
        ({}, [403, 403]),
        ({"may_send": is_adas, "may_cancel": is_adas}, [202, 403]),
    ]:
        with serving(only(wait, name="g"), authenticate=everyone(**rules)) as site:
            for tail in ("send/note", "cancel"):
                users = [site["ada"], site["bob"]]
                ids = [user.stop(user.start("g", {}))["id"] for user in users]
                replies = [
                    u.post(f"/runs/{id}/{tail}", 1) for u, id in zip(users, ids, strict=True)
                ]
                assert [reply.status_code for reply in replies] == codes


def test_one_caller_cannot_take_all_the_places():
    go = threading.Event()

    async def hold(state, ctx):
        await ctx.receive("go", bool)
        await ctx.effect("hold", go.wait, PATIENCE)

    with serving(only(hold, name="g"), authenticate=everyone(max_runs=1, may_send=True)) as site:
        ada = site["ada"]
        ids = [ada.stop(ada.start("g", {}, key=key))["id"] for key in "ab"]
        ada.post(f"/runs/{ids[0]}/send/go", True)
        eventually(lambda: site.store.info(ids[0]).status == "running")
        refused = [ada.post("/g/runs", {"input": {}}), ada.post(f"/runs/{ids[1]}/send/go", True)]
        repeated, _ = ada.start("g", {}, key="a"), site["bob"].start("g", {})
        go.set()
        assert ([reply.status_code for reply in refused], repeated) == ([429, 429], ids[0])
        assert ada.stop(ids[0])["status"] == "done"
        ada.start("g", {})


def test_a_served_agent_has_nothing_of_the_programs_own_conversation():
    agent = agent_for(lambda request: " ".join(m.text for m in request.messages), name="a")
    agent.run("Private.")
    with serving(agent) as site:
        assert site["ada"].stop(site["ada"].start("a", "Hello."))["output"] == "Hello."


def test_an_agent_with_its_own_table_streams_only_the_nodes_that_are_named():
    from agentgraph.serve import Served

    async def mask(state, ctx):
        text = await ask_model(ctx, "mask", ScriptedModel(["Masked."]), "Mask it.")
        state.messages[-1] = replace(state.messages[-1], text=text)

    model = ScriptedModel(lambda request: "Raw.")
    table = Agent(model).graph.table
    table[general.think]["answer"], table[mask] = mask, general.finalize
    agent = Agent(model, table=table, name="a")
    for served, streamed, shown in [
        (agent, "", "Masked."),
        (Served(agent, stream=[mask]), "Masked.", "Masked."),
        (Served(agent, stream=["think"]), "Raw.", "Raw."),
        (Served(Agent(model, name="a"), stream=[]), "", "Raw."),
    ]:
        with serving(served, location=":memory:") as site:
            assert text_of(site["ada"].events(site["ada"].start("a", "Hi."))) == streamed
            assert "".join(event.get("delta", "") for event in talk(site["ada"], ASK)) == shown


def test_only_the_tools_that_are_named_are_shown():
    from agentgraph.serve import Served

    def lookup() -> str:
        return "Internal."

    def model(request):
        calls = [call("add", a=1, b=2), call("lookup"), call("add", a="x", b=1)]
        return calls if request.messages[-1].role == "user" else "Fine."

    with serving(Served(agent_for(model, [add, lookup], name="a"), show_tools=[add])) as site:
        events = list((ada := site["ada"]).events(id := ada.start("a", "Go.")))
        for index, (last, _, _) in enumerate(events):
            assert list(ada.events(id, after=last)) == events[index + 1 :]
        over_ag_ui = talk(ada, ASK)
    assert [kind for _, kind, _ in events[:4]] == ["tool_call"] * 2 + ["tool_result"] * 2
    assert json.loads(events[0][2]["arguments"]) == {"a": 1, "b": 2}
    assert [(data["id"], data["text"], data["is_error"]) for _, _, data in events[2:4]] == [
        (events[0][2]["id"], "3", False),
        (events[1][2]["id"], "", True),
    ]
    assert [e["content"] for e in over_ag_ui if e["type"] == "TOOL_CALL_RESULT"] == [
        "3",
        "No result.",
    ]
    assert not any(word in str([events, over_ag_ui]) for word in ("lookup", "Internal"))


def test_a_shown_call_that_needs_approval_is_one_call():
    from agentgraph.serve import Served

    with serving(Served(clerk([]), show_tools=["refund"])) as site:
        events = talk(site["solo"], ASK)
        [interrupt] = events[-1]["outcome"]["interrupts"]
        events += resume(site["solo"], interrupt["id"], {"approved": True})
    calls = [(e["type"], e["toolCallId"]) for e in events if "toolCallId" in e]
    kinds = ["START", "ARGS", "END", "RESULT"]
    assert calls == [(f"TOOL_CALL_{kind}", interrupt["toolCallId"]) for kind in kinds]


class Line(BaseModel):
    price: Decimal
    weight: float


class Bill(State):
    lines: list[Line]
    extra: dict[str, Any]
    got: list[Line] = []


def test_a_number_keeps_its_digits_in_input_answers_events_and_output():
    from agentgraph.serve import Served

    async def work(bill, ctx):
        bill.got = [await ctx.ask("line", "Which?", answer=Line), await ctx.receive("line", Line)]

    line = f'{{"price": {LONG}, "weight": {LONG}}}'
    with serving(Served(only(work, Bill, name="g"), output=["lines", "extra", "got"])) as site:
        solo = site["solo"]

        def start(extra):
            lines = f'[{line}, {{"price": 10.50, "weight": 1.0}}]'
            return post_text(
                solo, "/g/runs", f'{{"input": {{"lines": {lines}, "extra": {{"n": {extra}}}}}}}'
            )

        assert [start(extra).status_code for extra in (LONG, "1e999999999", "1e-999999999")] == [
            422
        ] * 3
        id = start(f"[2.50, {10**30}]").json()["id"]
        question = solo.stop(id)["questions"][0]["id"]
        assert "as a string" in post_text(solo, f"/runs/{id}/send/line", line).text
        post_text(solo, f"/runs/{id}/answers", f'{{"{question}": {line}}}')
        assert solo.stop(id)["status"] == "waiting"
        post_text(solo, f"/runs/{id}/send/line", line)
        kept = {"price": LONG, "weight": float(LONG)}
        assert solo.stop(id)["output"] == {
            "lines": [kept, {"price": "10.50", "weight": 1}],
            "extra": {"n": [2.5, 10**30]},
            "got": [kept, kept],
        }


def test_an_agents_number_keeps_its_digits():
    agent = agent_for(
        lambda _: f'{{"price": {LONG}, "weight": 1.50}}', name="a", response_format=Line
    )
    with serving(agent) as site:
        assert talk(site["ada"], ASK)[-1]["result"] == {"price": LONG, "weight": 1.5}


def test_stalled_readers_hold_few_bytes_however_large_the_events():
    async def report(state, ctx):
        for number in range(150):
            ctx.emit([number, "y" * 100_000])
            await asyncio.sleep(0)

    with serving(only(report, Box, name="g")) as site, ExitStack() as stack:
        id = site["ada"].start("g", {})
        assert len(list(site["ada"].events(id))) == 151
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        for _ in range(10):
            reader = stack.enter_context(
                socket.create_connection(("127.0.0.1", urlsplit(site.url).port))
            )
            request = (
                f"GET /runs/{id}/events HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer ada\r\n\r\n"
            )
            reader.sendall(request.encode())
            seen = b""
            while b"yyy" not in seen:
                seen += reader.recv(1000)
        assert tracemalloc.get_traced_memory()[1] < 40 * 2**20


def test_an_option_that_would_be_ignored_is_refused():
    from agentgraph.serve import Caller, Served, make_app

    async def rule(run, question):
        return True

    async def work(state, ctx): ...

    agent, graph = agent_for([], name="a"), only(work, name="g")
    for said, attempt in [
        ("Leave out input=", lambda: Served(agent, input=[])),
        ("Leave out show_tools=", lambda: Served(graph, show_tools=["add"])),
        ("no tool 'ad'", lambda: Served(agent, show_tools=["ad"])),
        ("not one node", lambda: Served(agent, stream=["thinking"])),
        ("in brackets", lambda: Served(agent, show_tools="add")),
        ("sync function", lambda: Caller("ada", rule)),
        ("may_send is a bool", lambda: Caller("ada", may_send=["paid"])),
        ("sets the tag 'caller'", lambda: Caller("ada", tags={"caller": "bob"})),
        ("max_runs", lambda: Caller("ada", max_runs=-1)),
        (
            "max_body",
            lambda: make_app(graph, store=open_store(), authenticate=print, max_body=None),
        ),
    ]:
        with pytest.raises(GraphError, match=said):
            attempt()


def tenants(request):
    """The token is a name, and after a dot any tenant."""
    from agentgraph.serve import Caller

    name, _, tenant = request.headers["authorization"].split()[1].partition(".")
    return Caller(name, tags={"tenant": tenant} if tenant else {})


def parrot():
    return agent_for(lambda r: "|".join(m.text for m in r.messages if m.role == "user"), name="a")


def test_callers_with_one_name_and_other_tags_share_nothing():
    with serving(parrot(), authenticate=tenants) as site:
        ids = {}
        for who in ("ada.acme", "ada", "ada.globex"):
            assert site[who].http.get("/runs/k").status_code == 404
            for id in ids.values():
                assert site[who].http.get(f"/runs/{id}").status_code == 404
                assert site[who].http.get(f"/runs/{id}/events").status_code == 404
                assert site[who].post(f"/runs/{id}/cancel").status_code == 404
            ids[who] = site[who].start("a", who, thread="u", key="k")
            assert site[who].stop("k")["output"] == who
            assert talk(site[who], ASK | {"content": who})[-1]["result"] == who
        assert site.store.find("a/ada,tenant=acme/k").id == ids["ada.acme"]
        assert site.store.find("a/ada/k").id == ids["ada"]


def test_a_name_that_was_stored_without_tags_stays_its_callers():
    agent, tags = parrot(), {"caller": "ada", "tenant": "acme"}
    with open_store("runs.db") as store:
        old = agent.run("old", thread="a/ada/u", key="a/ada/k", tags=tags, store=store)
    with serving(agent, authenticate=tenants) as site:
        assert site["ada.acme"].stop("k")["id"] == old.id
        for who, heard in [("ada", "new"), ("ada.globex", "new"), ("ada.acme", "old|new")]:
            assert site[who].stop(site[who].start("a", "new", thread="u"))["output"] == heard
        assert site["ada"].http.get("/runs/k").status_code == 404
        assert site["ada"].stop(site["ada"].start("a", "more", thread="u"))["output"] == "new|more"


def test_a_key_or_thread_that_could_not_be_named_again_is_refused():
    with serving(parrot()) as site:
        for body, words in [
            ({"key": "заказ-" * 9}, "the limit is 256"),
            ({"thread": "заказ-" * 9}, "the limit is 256"),
            ({"key": "2027/17"}, "cannot have a '/'"),
            ({"key": ".."}, "cannot have a '/'"),
        ]:
            reply = site["ada"].post("/a/runs", {"input": "x", **body})
            assert (reply.status_code, words in reply.text) == (422, True)
        assert site.store.runs() == []
        id = site["ada"].start("a", "x", key="я")
        assert site["ada"].stop("я")["id"] == site.store.find("a/ada/%D1%8F").id == id


def test_an_answer_that_another_overtakes_is_told_that_it_was_dropped(monkeypatch):
    with serving(clerk([])) as site:
        id = site["ada"].start("a", "x")
        [question] = site["ada"].stop(id)["questions"]
        claim = site.store.backend.claim

        def approve_first(*arguments):
            monkeypatch.setattr(site.store.backend, "claim", claim)
            Client(site.store).answer(id, {question["id"]: True})
            return claim(*arguments)

        monkeypatch.setattr(site.store.backend, "claim", approve_first)
        for _ in range(2):
            reply = site["mia"].post(f"/runs/{id}/answers", {question["id"]: False})
            assert (reply.status_code, "this answer was dropped" in reply.text) == (409, True)


def test_an_answer_that_a_cancel_overtakes_is_told_of_no_verb_that_http_lacks(monkeypatch):
    with serving(clerk([])) as site:
        id = site["ada"].start("a", "x")
        [question] = site["ada"].stop(id)["questions"]
        claim = site.store.backend.claim

        def cancel_first(*arguments):
            monkeypatch.setattr(site.store.backend, "claim", claim)
            site.store.cancel(id)
            return claim(*arguments)

        monkeypatch.setattr(site.store.backend, "claim", cancel_first)
        for _ in range(2):
            reply = site["mia"].post(f"/runs/{id}/answers", {question["id"]: True})
            assert reply.json()["detail"] == f"Run {id} is cancelled, so it takes no answer."


@pytest.mark.parametrize(
    "start",
    [
        "make_app(graph, store=open_store(), authenticate=print)",
        "asyncio.run(asyncio.wait_for(Worker(graph, store=open_store()).aserve(), 0.1))",
    ],
)
def test_servers_and_workers_load_the_validator_before_an_answer_needs_it(start):
    script = f"""
import asyncio, contextlib, sys
from agentgraph import Worker, open_store
from agentgraph.graphs.refund import graph
from agentgraph.serve import make_app
with contextlib.suppress(TimeoutError):
    {start}
assert "jsonschema" in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
