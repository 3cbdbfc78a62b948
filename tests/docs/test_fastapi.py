"""The code of docs/fastapi.md, under uvicorn on loopback."""

import asyncio
import json
import re
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import httpx2
import pytest

from agentgraph import ModelError, open_store
from agentgraph.testing import ScriptedModel

pytest.importorskip("fastapi", reason="needs fastapi, from the test extra")
uvicorn = pytest.importorskip("uvicorn", reason="needs uvicorn, from the ui extra")

PAGE = Path(__file__).parents[2] / "docs/fastapi.md"
PATIENCE = 30


class Gate:
    """Holds up a call in the server until the test opens it."""

    def __init__(self):
        self.reached, self.open = threading.Event(), threading.Event()
        self.open.set()

    async def wait(self):
        self.reached.set()
        assert await asyncio.to_thread(self.open.wait, PATIENCE)


class Bank:
    def __init__(self):
        self.paid, self.gate = [], Gate()

    async def refund(self, customer: str, amount: float) -> str:
        await self.gate.wait()
        if amount == 13:
            raise OSError("internal detail")
        self.paid.append((customer, amount))
        return "receipt"


class Service:
    def __init__(self, page, client):
        self.page, self.client, self.bank = page, client, page.refunds.bound_deps

    def get(self, user, path):
        return self.client.get(path, headers={"Authorization": f"Bearer {user}"})

    def post(self, user, path, body):
        return self.client.post(path, json=body, headers={"Authorization": f"Bearer {user}"})

    def stream(self, user, path, body):
        headers = {"Authorization": f"Bearer {user}"}
        return self.client.stream("POST", path, json=body, headers=headers)

    def paused(self, user="ada", amount=250):
        """A new refund's id, the path for its answers, and its question's id."""
        last = lines(self.post(user, "/refunds", {"amount": amount}))[-1]
        return last["run"], f"/refunds/{last['run']}/answers", last["questions"][0]["id"]


def lines(response):
    assert response.status_code == 200, response.text
    return [json.loads(line) for line in response.text.splitlines()]


@contextmanager
def serving():
    page = sys.modules["fastapi_page"] = ModuleType("fastapi_page")
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    exec("\n\n".join(blocks), vars(page))
    page.refunds = page.refunds.bind(Bank())
    page.assistant.model = ScriptedModel()
    page.USERS.update({name: page.User(name, name == "mia") for name in ("ada", "bob", "mia")})
    server = uvicorn.Server(uvicorn.Config(page.app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            with httpx2.Client(base_url=url, timeout=PATIENCE, trust_env=False) as client:
                yield Service(page, client)
        finally:
            server.should_exit = True
            thread.join(PATIENCE)
            del sys.modules["fastapi_page"]


@pytest.fixture
def service():
    with serving() as service:
        yield service


def test_a_refund_is_approved_after_a_restart():
    with serving() as service:
        id, answers, question = service.paused()
    with serving() as service:
        assert lines(service.post("mia", answers, {question: True})) == [
            {"run": id, "status": "running"},
            {"step": "review", "edge": "yes"},
            {"step": "pay", "edge": None},
            {"run": id, "status": "done", "questions": []},
        ]
        assert service.get("ada", f"/refunds/{id}").json()["receipt"] == "receipt"
        assert service.page.store.load(id).steps[0].questions[0].answered_by == "mia"


def test_a_double_click_gives_409_and_pays_once(service):
    _, answers, question = service.paused()
    with ThreadPoolExecutor() as pool:
        clicks = list(pool.map(lambda _: service.post("mia", answers, {question: True}), range(4)))
    assert sorted(click.status_code for click in clicks) == [200, 409, 409, 409]
    assert service.post("mia", answers, {question: False}).status_code == 409
    assert service.bank.paid == [("ada", 250)]


def test_a_bad_answer_gives_422_and_leaves_the_question_open(service):
    _, answers, question = service.paused()
    for body in [{question: "yes"}, {question: 1}, {"other": True}, [True]]:
        assert service.post("mia", answers, body).status_code == 422
    assert lines(service.post("mia", answers, {question: False}))[-1]["status"] == "done"
    assert service.bank.paid == []


def test_only_another_person_who_is_a_manager_may_approve(service):
    id, answers, question = service.paused()
    for user, status in {"stranger": 401, "bob": 404, "ada": 403}.items():
        assert service.post(user, answers, {question: True}).status_code == status
    for unknown in ["missing", id[:6]]:
        assert service.get("mia", f"/refunds/{unknown}").status_code == 404
    _, answers, question = service.paused("mia")
    assert service.post("mia", answers, {question: True}).status_code == 403
    assert service.bank.paid == []


def test_a_client_sets_only_the_amount(service):
    body = {"amount": 5, "customer": "bob", "receipt": "forged"}
    id = lines(service.post("ada", "/refunds", body))[0]["run"]
    assert service.page.store.load(id).state == {"customer": "ada", "amount": 5, "receipt": None}
    assert service.post("ada", "/refunds", {"amount": -5}).status_code == 422


def test_lines_come_while_the_run_works_and_a_disconnect_does_not_stop_it():
    with serving() as service:
        id, answers, question = service.paused()
        service.bank.gate.open.clear()
        with service.stream("mia", answers, {question: True}) as response:
            assert any("review" in line for line in response.iter_lines())
        assert service.get("ada", f"/refunds/{id}").json()["status"] == "running"
        service.bank.gate.open.set()
    with open_store("runs.db") as store:
        assert (store.load(id).status, service.bank.paid) == ("done", [("ada", 250)])


def test_a_failure_ends_the_stream_and_keeps_its_details(service, caplog):
    _, answers, question = service.paused(amount=13)
    response = service.post("mia", answers, {question: True})
    assert lines(response)[-1]["status"] == "failed"
    assert "internal detail" in caplog.text
    assert "internal detail" not in response.text


def test_each_user_has_a_conversation_which_a_failed_turn_does_not_spoil(service):
    model = service.page.assistant.model = ScriptedModel(
        ["Hi Ada.", "Hi Bob.", ModelError("down"), "Ada."]
    )
    first = lines(service.post("ada", "/chat", {"text": "I am Ada."}))
    assert {"text": "Hi Ada."} in first
    for user, text in [("bob", "I am Bob."), ("ada", "Lost."), ("ada", "Who am I?")]:
        service.post(user, "/chat", {"text": text})
    sent = [[message.text for message in request.messages[1:]] for request in model.requests]
    assert (sent[1], sent[3]) == (["I am Bob."], ["I am Ada.", "Hi Ada.", "Lost.", "Who am I?"])
    assert service.get("mia", f"/refunds/{first[0]['run']}").status_code == 404


def test_a_second_message_during_a_turn_gives_409(service):
    gate = Gate()
    gate.open.clear()

    async def slow(request):
        await gate.wait()
        return "At last."

    service.page.assistant.model = ScriptedModel([slow, "Hi Bob."])
    with service.stream("ada", "/chat", {"text": "One."}) as response:
        assert gate.reached.wait(PATIENCE)
        assert service.post("ada", "/chat", {"text": "Two."}).status_code == 409
        assert {"text": "Hi Bob."} in lines(service.post("bob", "/chat", {"text": "Hello."}))
        gate.open.set()
        assert b"At last." in response.read()
