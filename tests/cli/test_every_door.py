"""The command line, the web interface and HTTP hold a stored run to the same rules."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

pytest.importorskip("agentgraph.serve", reason="needs the serve extra", exc_type=ImportError)

from agentgraph import Client, Worker, open_store
from agentgraph.targets import load_target
from tests.cli.driving import PATIENCE, cli, process, refusal, write
from tests.serve.serving import serving as serving_http
from tests.servers import eventually
from tests.ui.serving import serving as serving_pages
from tests.ui.test_server import client_for, outcome

APP = """
import os, time
from agentgraph import END, Agent, Context, Graph, State, tool
from agentgraph.testing import ScriptedModel, call

class Got(State):
    got: list = []

async def first(got: Got, ctx: Context[None]) -> None:
    winner, _ = await ctx.race(yes=ctx.ask("ok", "OK?", answer=bool), news=ctx.receive("news", int))
    got.got = [winner]

async def second(got: Got, ctx: Context[None]) -> None:
    await ctx.ask("more", "More?", answer=bool)

def hold() -> None:
    open("held", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.01)

async def both(got: Got, ctx: Context[None]) -> None:
    async def one(key):
        answer = await ctx.ask(key, f"Take {key}?", answer=bool)
        await ctx.effect(f"hold {key}", hold)
        return answer

    got.got = await ctx.gather(*map(one, "ab"))

async def hurry(got: Got, ctx: Context[None]) -> None:
    await ctx.ask("ok", "OK?", answer=bool, timeout=1)

def a(got: Got) -> None: ...
def b(got: Got) -> None: ...

@tool(requires_approval="always")
def pay(amount: int) -> str:
    "Pay."
    return f"Paid {amount}."

def script(request):
    return "Done." if any(m.role == "tool" for m in request.messages) else call("pay", amount=5)

raced = Graph(Got, {first: second, second: END}, name="raced")
busy = Graph(Got, {both: END}, name="busy")
hurried = Graph(Got, {hurry: END}, name="hurried")
two = Graph(Got, {a: b, b: END}, name="two")
payer = Agent(ScriptedModel(script), tools=[pay], name="payer", display="off")
"""


class Door:
    """`answer` and `recover` give the words of a refusal, or None if the request was taken."""

    def __init__(self, kind, stack):
        write("app.py", APP)
        self.kind, self.stack = kind, stack
        self.has_workers = kind not in ("command", "page")
        self.store = stack.enter_context(open_store("runs.db"))

    def start(self, name, given=None, status="paused", **options):
        self.target, given = load_target(f"app.py:{name}"), given or {}
        if self.has_workers:  # an app brings a worker
            self.site = self.stack.enter_context(serving_http(self.target.subject))
            id = Client(self.store).submit(self.target.subject, given, **options)
        else:
            try:
                id = self.target.run(given, store=self.store, **options).id
            except Exception as error:
                id = error.run.id
        if self.kind.startswith("page"):
            workers = Client(self.store) if self.has_workers else None
            url = self.stack.enter_context(serving_pages(self.store, workers=workers))
            self.page = self.stack.enter_context(client_for(url))
        return self.reaching(id, status)

    def reaching(self, id, status):
        eventually(lambda: (info := self.store.info(id)).status == status and not info.owned)
        return self.store.load(id)

    def answer(self, run, question, value):
        if self.kind == "http":
            response = self.site["solo"].post(f"/runs/{run.id}/answers", {question.id: value})
            assert response.status_code in (202, 409, 422)
            return response.json().get("detail")
        if self.kind.startswith("page"):
            return self.post(run.id, "answer", question=question.id, answer=json.dumps(value))
        return self.command("answer", run.id, json.dumps(value), "--question", question.id)

    def recover(self, run, max_steps=None):
        if self.kind.startswith("page"):
            return self.post(run.id, "recover", max_steps=max_steps)
        return self.command(
            "recover", run.id, *(["--max-steps", str(max_steps)] if max_steps else [])
        )

    def post(self, id, verb, **body):
        response = self.page.post(f"/api/runs/{id}/{verb}", json=body)
        said = response.json().get("error") or outcome(self.page, response)
        return None if said == id else said

    def command(self, *words):
        with process(*words, "--store", "runs.db", *["--detach"] * self.has_workers) as running:
            said = running.communicate(timeout=PATIENCE)[1]
        return said if running.returncode == 2 else None


KINDS = ["command", "command with workers", "page", "page with workers", "http"]


@pytest.fixture(params=KINDS)
def door(request):
    with ExitStack() as stack:
        yield Door(request.param, stack)
        Path("go").touch()


def test_an_answer_to_a_withdrawn_question_is_refused_as_such(door):
    run = door.start("raced")
    if door.has_workers:
        Client(door.store).send(run.id, "news", 1)
    else:
        door.target.subject.send(run.id, "news", 1, store=door.store)
    eventually(lambda: door.store.info(run.id).node == "second")
    moved_on = door.reaching(run.id, "paused")
    assert "was withdrawn" in door.answer(run, run.questions[0], True)
    assert door.store.load(run.id).events == moved_on.events
    assert door.answer(run, moved_on.questions[0], True) is None
    door.reaching(run.id, "done")
    assert "was withdrawn" in door.answer(run, run.questions[0], True)


def test_an_answer_that_wins_its_race_is_taken(door):
    run = door.start("raced")
    assert door.answer(run, run.questions[0], True) is None
    eventually(lambda: door.store.load(run.id).state["got"] == ["yes"])


def test_an_answer_after_an_event_that_no_one_has_read_yet_is_reported(door):
    run = door.start("raced")
    door.store.send(run.id, "news", 1)
    said = door.answer(run, question := run.questions[0], True)
    eventually(lambda: door.store.load(run.id).state["got"] == ["news"])
    if door.kind == "page":  # the run was going by the time that it lost, so its card tells
        page = door.page.get(f"/api/runs/{run.id}", params={"watch": f"{run.id}.{question.id}"})
        [said] = (card["state"] for card in page.json()["questions"] if card["id"] == question.id)
    assert "withdrawn" in said


def test_an_answer_for_workers_that_would_lose_is_refused_and_not_stored():
    write("app.py", APP)
    graph = load_target("app.py:raced").subject
    with open_store("runs.db") as store:
        id, worker = Client(store).submit(graph, {}), Worker(graph, store=store)
        worker.serve(once=True)
        store.send(id, "news", 1)
        assert "does not count" in refusal("approve", id, "--detach", "--store", "runs.db")
        worker.serve(once=True)
        run = store.load(id)
    assert (run.state["got"], run.steps[0].questions[0].answered) == (["news"], False)


def test_edited_arguments_that_the_tool_cannot_take_leave_the_approval_open(door):
    run = door.start("payer", "Pay.")
    [question] = run.questions
    bad, good = ({"approved": True, "arguments": {"amount": amount}} for amount in ("lots", 7))
    assert "cannot take these arguments" in door.answer(run, question, bad)
    assert door.store.load(run.id).events == run.events
    assert door.answer(run, question, good) is None
    assert "Paid 7." in str(door.reaching(run.id, "done").state["messages"])


def test_an_answer_waits_for_a_busy_run(door):
    run = door.start("busy")
    with ThreadPoolExecutor() as pool:
        try:
            earlier = pool.submit(door.answer, run, run.questions[0], True)
            eventually(Path("held").exists)
            assert door.answer(run, run.questions[0], False)  # refused, and not kept waiting
            later = pool.submit(door.answer, run, run.questions[1], False)
            time.sleep(
                2.5 if door.kind.startswith("command") else 0.3
            )  # so that it meets a busy run
        finally:
            Path("go").touch()
        assert (earlier.result(), later.result()) == (None, None)
    assert door.reaching(run.id, "done").state["got"] == [True, False]


@pytest.mark.parametrize("door", ["http"], indirect=True)
def test_a_caller_is_told_if_the_run_stays_busy(door):
    run = door.start("busy")
    assert door.answer(run, run.questions[0], True) is None
    assert "is busy" in door.answer(run, run.questions[1], False)
    Path("go").touch()
    assert door.reaching(run.id, "paused").questions[0].id == run.questions[1].id


@pytest.mark.parametrize("door", ["command", "page"], indirect=True)
def test_a_late_answer_changes_nothing(door):
    run = door.start("hurried")
    eventually(lambda: run.questions[0].is_overdue(time.time()))
    assert "does not count" in door.answer(run, run.questions[0], True)
    assert door.store.load(run.id).events == run.events


@pytest.mark.parametrize("door", KINDS[:-1], indirect=True)
def test_recovering_needs_a_higher_step_limit(door):
    run = door.start("two", status="failed", max_steps=1)
    assert "Give a limit above the 1 steps" in door.recover(run)
    assert door.store.load(run.id).events == run.events
    assert door.recover(run, max_steps=2) is None
    door.reaching(run.id, "done")


@pytest.mark.parametrize("door", ["page"], indirect=True)
def test_a_page_changes_no_keyed_run_by_the_start_of_its_id(door):
    run = door.start("raced", key="ticket-1")
    for verb in ("cancel", "recover"):
        assert "No run has the key" in door.post(run.id[:2], verb)
    assert door.store.load(run.id).events == run.events


def test_a_queued_run_is_not_queued_again():
    id = cli("run", "order", "--detach").stdout.strip()
    assert "is queued, so there is nothing to recover" in refusal("recover", id, "--detach")


def test_looking_at_a_store_runs_none_of_the_code_that_it_names():
    write("planted.py", "open('ran', 'a').close()\nfrom agentgraph.graphs.refund import graph")
    cli("run", "planted.py", '{"amount": 5}', code=3)
    Path("ran").unlink()
    with open_store(".agentgraph/runs.db") as store, serving_pages(store) as url:
        id = store.find("last").id
        with client_for(url) as page:
            for path in ("runs", "inbox", f"runs/{id}", f"runs/{id}/past"):
                page.get(f"/api/{path}").raise_for_status()
            page.get(f"/runs/{id}.html").raise_for_status()
    for line in (
        *("runs", "show last --state", "draw last", "draw last run.html", "diff last last"),
        *("draw refund --runs", "check refund", "worker refund --once", "export last run.jsonl"),
        *("cancel last", "prune --older-than 1d", "import run.jsonl --store other.db"),
    ):
        cli(*line.split())
    for verb in ("approve", "replay"):
        assert "not on record" in refusal(verb, "last", "--store", "other.db")
    assert not Path("ran").exists()
    cli("recover", "last", code=3)
    assert Path("ran").exists()
