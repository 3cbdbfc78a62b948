import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import Field

from agentgraph import END, Client, Graph, GraphError, State, open_store
from agentgraph.testing import call
from tests.agent.agents import agent_for
from tests.kit import only
from tests.serve.serving import authenticate, serving
from tests.servers import PATIENCE, eventually


class Ticket(State):
    amount: float = Field(gt=0)
    receipt: str | None = None
    note: str = "internal"


class Bank:
    def __init__(self, user, paid):
        self.user, self.paid = user, paid

    def pay(self, amount: float) -> str:
        if amount == 13:
            raise OSError("internal detail")
        self.paid.append((self.user, amount))
        return "r-1"


async def review(ticket, ctx):
    await ctx.gather(
        *(ctx.ask(f"ok {n}", "Refund?", answer=bool) for n in range(1 + (ticket.amount > 1000)))
    )


async def pay(ticket, ctx):
    ticket.receipt = await ctx.effect("pay", ctx.deps.pay, ticket.amount)


def refunds(paid):
    from agentgraph.serve import Served

    graph = Graph(Ticket, {review: pay, pay: END}, deps=Bank, name="refund")
    return Served(graph.bind(make=lambda tags: Bank(tags["caller"], paid)), output=["receipt"])


def paused(user, amount=250):
    id = user.start("refund", {"amount": amount})
    return id, *(question["id"] for question in user.stop(id)["questions"])


@pytest.fixture
def site():
    with serving(refunds(paid := []), max_body=10_000) as site:
        site.paid = paid
        yield site


@pytest.fixture(scope="module")
def empty_site():
    """One server for the tests that store nothing."""
    pytest.importorskip("agentgraph.serve", reason="needs the serve extra", exc_type=ImportError)
    with serving(refunds([]), max_body=10_000, location=":memory:") as site:
        yield site


def test_a_manager_approves_a_customers_refund_after_a_restart():
    with serving(refunds(paid := [])) as site:
        id, question = paused(site["ada"])
    with serving(refunds(paid)) as site:
        ada, mia = site["ada"], site["mia"]
        assert ada.post(f"/runs/{id}/answers", {question: True}).status_code == 403
        assert ada.http.get("/questions").json()["questions"] == []
        [listed] = mia.http.get("/questions").json()["questions"]
        assert (listed["run"], listed["id"], listed["caller"]) == (id, question, "ada")
        assert mia.post(f"/runs/{id}/answers", {question: True}).status_code == 202
        assert (ada.stop(id)["output"], paid) == ({"receipt": "r-1"}, [("ada", 250)])
        assert mia.http.get(f"/runs/{id}").json()["output"] is None
        assert site.store.load(id).steps[0].questions[0].answered_by == "mia"


def test_nobody_else_knows_of_a_run(site):
    id, question = paused(site["ada"])
    for name, status in [("bob", 404), ("", 401)]:
        user = site[name]
        tried = [user.http.get(f"/runs/{id}{tail}") for tail in ("", "/events")]
        tried += [
            user.post(f"/runs/{id}/{tail}", {question: True})
            for tail in ("answers", "cancel", "send/x")
        ]
        assert {response.status_code for response in tried} == {status}
    assert site["bob"].http.get(f"/runs/{id}").text == site["bob"].http.get("/runs/%00nothing").text
    assert site["mia"].post(f"/runs/{id}/cancel").status_code == 404
    own, question = paused(site["mia"])
    assert site["mia"].post(f"/runs/{own}/answers", {question: True}).status_code == 403
    assert site["ada"].post(f"/runs/{id}/cancel").status_code == 403
    own, _ = paused(site["solo"])
    assert site["solo"].post(f"/runs/{own}/cancel").status_code == 202
    assert [site.store.info(one).status for one in (id, own)] == ["paused", "cancelled"]


def test_keys_and_threads_are_each_callers_own():
    agent = agent_for(
        lambda request: " ".join(m.text for m in request.messages if m.role == "user"), name="a"
    )
    with serving(agent) as site:
        # The second pair would be the first, if names were only joined.
        ids = [
            site[who].start("a", who, key="c", thread=thread)
            for who, thread in [("a/b", "c"), ("a", "b/c"), ("bob", "c")] * 2
        ]
        assert (ids[:3], len(set(ids))) == (ids[3:], 3)
        assert (
            site["bob"].stop(site["bob"].start("a", "again", thread="c"))["output"] == "bob again"
        )
        assert (
            site["bob"].post("/a/runs", {"input": "other", "key": "c", "thread": "c"}).status_code
            == 409
        )
        assert site["bob"].post(f"/runs/{ids[2]}/send/steer", {}).status_code == 403


def test_quick_answers_pay_once_and_do_not_collide(site):
    id, *questions = paused(site["ada"], 5000)
    with ThreadPoolExecutor() as pool:
        sent = pool.map(
            lambda q: site["mia"].post(f"/runs/{id}/answers", {q: True}).status_code, questions * 2
        )
    assert sorted(sent) == [202, 202, 409, 409]
    assert (site["ada"].stop(id)["status"], len(site.paid)) == ("done", 1)


@pytest.mark.parametrize("show_errors", [False, True])
def test_an_error_stays_on_the_server_unless_the_app_opts_in(show_errors):
    with serving(refunds([]), show_errors=show_errors) as site:
        id, question = paused(site["solo"], 13)
        site["solo"].post(f"/runs/{id}/answers", {question: True})
        assert ("internal" in str(list(site["solo"].events(id)))) == show_errors


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        ('{"input": {"amount": -1}}', 422, "amount"),
        ('{"input": {"amount": 1, "receipt": "forged"}}', 422, "receipt"),
        ('{"input": {"amount": 1}, "tags": {"caller": "bob"}}', 422, "tags"),
        ('{"input": {"amount": 1}, "thread": "t"}', 422, "thread"),
        ('{"input": {"amount": 1}, "key": ""}', 422, "key"),
        ('{"input": {"amount": NaN}}', 422, "JSON"),
        ('{"input": "\\ud800"}', 422, "JSON"),
        ("[" * 150 + "]" * 150, 422, "nests deeper"),
        ("[" * 5000, 422, "JSON"),
        (" " * 20_000, 413, "Too Large"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_refused_by_name(empty_site, body, status, named):
    response = empty_site["ada"].http.post(
        "/refund/runs", content=body, headers={"Content-Type": "application/json"}
    )
    assert (response.status_code, named in response.text) == (status, True)
    assert empty_site.store.runs() == []


def test_bad_answers_leave_the_run_paused(site):
    id, question = paused(site["ada"])
    for body in ({question: "yes"}, {"other": True}, {}, [True]):
        assert site["mia"].post(f"/runs/{id}/answers", body).status_code == 422
    assert site["mia"].http.post(f"/runs/{id}/answers", data={question: "true"}).status_code == 415
    assert (
        site["ada"].http.post(f"/runs/{id}/cancel", headers={"Origin": "null"}).status_code == 415
    )
    assert site.store.info(id).status == "paused"


def test_events_are_checked_and_sent_once():
    from agentgraph.serve import Caller, Served

    async def wait(ticket, ctx):
        ticket.receipt = await ctx.receive("news", str) + await ctx.receive("news", str)

    served = Served(Graph(Ticket, {wait: END}, name="refund"), output=["receipt"])
    with serving(
        served, authenticate=lambda _: Caller("ada", may_send=lambda run, name: name == "news")
    ) as site:
        id = (ada := site["ada"]).start("refund", {"amount": 1})
        assert ada.stop(id)["status"] == "waiting"
        assert [
            ada.post(f"/runs/{id}/send/{name}", 5).status_code for name in ("news", "paid")
        ] == [422, 403]
        for text in "aab":
            assert (
                ada.post(
                    f"/runs/{id}/send/news", text, headers={"Idempotency-Key": text}
                ).status_code
                == 202
            )
        assert ada.stop(id)["output"] == {"receipt": "ab"}


def test_no_route_reads_an_old_runs_history(decoded):
    async def listen(ticket, ctx):
        ctx.emit(news := await ctx.receive("news", str))
        if news == "ask":
            await ctx.ask("sure", "Sure?", answer=bool)

    graph = Graph(Ticket, {listen: {None: listen, KeyError: END}}, name="refund")
    with serving(graph) as site:
        id = (solo := site["solo"]).start("refund", {"amount": 1})
        solo.stop(id)
        for _ in range(150):
            site.store.send(id, "news", "old")
        *_, (last, _, _) = solo.events(id)
        decoded.clear()
        for _ in range(2):
            sent = solo.post(f"/runs/{id}/send/news", "ask", headers={"Idempotency-Key": "k"})
            assert sent.status_code == 202
        (_, _, progress), (last, _, stop) = solo.events(id, after=last)
        assert progress == {"data": "ask"}
        answers = {stop["questions"][0]["id"]: True}
        assert solo.post(f"/runs/{id}/answers", answers).status_code == 202
        assert [data["status"] for _, _, data in solo.events(id, after=last)] == ["waiting"]
        assert site["bob"].post(f"/runs/{id}/send/news", "x").status_code == 404
        assert len(decoded) < 400 < len(site.store.load(id).events) / 1.5
        assert solo.post(f"/runs/{id}/answers", answers).status_code == 409


def test_past_the_limit_of_runs_the_refusal_is_at_once():
    go = threading.Event()

    async def hold(ticket, ctx):
        await asyncio.to_thread(go.wait, PATIENCE)

    with serving(Graph(Ticket, {hold: END}, name="refund"), max_runs=2) as site:
        ids = [site["ada"].start("refund", {"amount": 1}) for _ in range(2)]
        refused = site["ada"].post("/refund/runs", {"input": {"amount": 1}})
        go.set()
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert [site["ada"].stop(id)["output"] for id in ids] == [None, None]
        site["ada"].start("refund", {"amount": 1})


def test_a_run_that_is_being_stored_counts_once(monkeypatch):
    stored, go = threading.Event(), threading.Event()
    submit = Client.asubmit

    async def slow_to_return(*args, **options):
        id = await submit(*args, **options)
        if not stored.is_set():
            stored.set()
            await asyncio.sleep(0.3)
        return id

    async def hold(ticket, ctx):
        await asyncio.to_thread(go.wait, PATIENCE)

    def start(name):
        return site[name].post("/refund/runs", {"input": {"amount": 1}}).status_code

    monkeypatch.setattr(Client, "asubmit", slow_to_return)
    graph = Graph(Ticket, {hold: END}, name="refund")
    with serving(graph, max_runs=2) as site, ThreadPoolExecutor(6) as pool:
        Client(site.store).submit(only(hold, Ticket, name="not served"), Ticket(amount=1))
        stored.clear()
        first = pool.submit(start, "ada")
        stored.wait(PATIENCE)
        statuses = [*pool.map(start, "bcdef"), first.result()]
        go.set()
    assert sorted(statuses) == [202] * 2 + [429] * 4


def test_a_callers_key_stands_for_the_id():
    other = only(pay, Ticket, name="other", deps=Bank).bind(Bank("", []))
    with serving(refunds([]), other) as site:
        id = (solo := site["solo"]).start("refund", {"amount": 1}, key="t 17")
        question = solo.stop("t 17")["questions"][0]["id"]
        assert site["mia"].http.get("/runs/t 17").status_code == 404
        assert solo.post("/runs/t 17/send/note", 1).json() == {"id": id}
        Client(site.store).send("refund/solo/t 17", "note", 2)
        assert solo.post("/runs/t 17/answers", {question: True}).json() == {"id": id}
        assert solo.stop("t 17")["id"] == id
        solo.start("other", {"amount": 1}, key="t 17")
        assert solo.post("/runs/t 17/cancel").status_code == 409


def test_the_log_says_why_a_run_does_not_start(caplog):
    class Claim(State):
        amount: float = 0
        approved: bool = False

    graph = only(pay, Claim, name="claim", deps=Bank).bind(make=lambda tags: tags["user"])
    with serving(graph) as site:
        site["ada"].start("claim", {})
        eventually(lambda: "tried again in 5 s" in caplog.text)
        assert "KeyError: 'user' (at " in caplog.text


def test_it_mounts_in_another_app_and_describes_its_types():
    from fastapi import FastAPI

    def mounted(app):
        (outer := FastAPI()).mount("/agents", app)
        return outer

    with serving(refunds([]), wrap=mounted, prefix="/agents", location=":memory:") as site:
        assert len(paused(site["ada"])) == 2
        schemas = site[""].http.get("/openapi.json").json()["components"]["schemas"]
    fields = {name: list(schema.get("properties", ())) for name, schema in schemas.items()}
    assert (fields["refund_input"], fields["refund_output"]) == (["amount"], ["receipt"])


def test_mistakes_are_named():
    from agentgraph.serve import Served, make_app

    with pytest.raises(TypeError, match="authenticate"):
        make_app(refunds([]), store=open_store())
    with pytest.raises(GraphError, match="authenticate is a function"):
        make_app(refunds([]), store=open_store(), authenticate=None)
    with pytest.raises(GraphError, match="needs deps"):
        make_app(refunds([]).subject.bind(None), store=open_store(), authenticate=authenticate)
    with pytest.raises(GraphError, match="no field 'reciept'"):
        Served(refunds([]).subject, output=["reciept"])


def test_servers_share_postgresql_and_leave_runs_to_temporal(
    database, temporal, monkeypatch, tmp_path
):
    from tests.distributed.fleet import serving as working

    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "temporal.toml"))
    served, agent = refunds(paid := []), agent_for(lambda request: "Hello.", name="a")
    options = {"location": database, "temporal": temporal.address}
    with (
        serving(served, agent, **options) as one,
        serving(served, agent, **options) as two,
        working(database, temporal, served.subject, agent),
    ):
        id, question = paused(one["ada"])
        two["mia"].post(f"/runs/{id}/answers", {question: True})
        assert (one["ada"].stop(id)["status"], paid) == ("done", [("ada", 250)])
        assert next(two["ada"].events(one["ada"].start("a", "Hi.")))[2]["text"] == "Hello."


@pytest.mark.filterwarnings("ignore:The agent reached max_iterations")
def test_an_agent_that_ran_out_of_iterations_says_so():
    def again(request):
        return call("think") if request.messages[-1].text != "Stop." else "Done."

    with serving(agent_for(again, name="a", max_iterations=1)) as site:
        views = [site["ada"].stop(site["ada"].start("a", text)) for text in ("Go.", "Stop.")]
    assert [(view["status"], view["truncated"]) for view in views] == [
        ("done", True),
        ("done", False),
    ]
