"""The outcome of each error that real clients raise, against servers that act and then fail."""

import asyncio
import json
import socket
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from agentgraph import Agent, node, tool
from agentgraph.testing import ScriptedModel, call
from tests.kit import Box, only, tries

ACTS = {"500": "in_doubt", "502": "in_doubt", "524": "in_doubt", "408": "in_doubt"}
ACTS |= {
    "drop": "in_doubt",
    "cut": "in_doubt",
    "hang": "in_doubt",
    "409": "failed",
    "html": "failed",
}
DOES_NOT_ACT = ["400", "402", "404", "429", "closed"]


def need(module):
    return pytest.importorskip(module, reason="needs real clients: pip install --group clients")


@pytest.fixture(scope="module")
def bank():
    """A server that pays, unless its `fate` is a refusal, and then fails as that says."""

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_): ...

        def do_POST(self):
            fate = "404" if self.path == "/receipt" else server.fate
            self.rfile.read(int(self.headers.get("content-length", 0)))
            server.requests += 1
            if fate == "hang":
                self.rfile.read(1)  # until the client gives up
            if fate not in ("drop", "hang"):
                error = {"error": {"message": "No.", "type": "card_error"}, "__type": "No"}
                body = b"<p>Paid" if fate == "html" else json.dumps(error).encode()
                self.send_response(int(fate) if fate.isdigit() else 200)
                self.send_header("content-length", str(len(body) + (fate == "cut")))
                self.send_header("location", server.receipt)
                self.end_headers()
                self.wfile.write(body)

        do_GET = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.receipt, server.requests = "/receipt", 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def closed_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


def with_urllib(url, seconds):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return json.load(opener.open(url, b"", seconds))


def with_requests(url, seconds):
    with need("requests").Session() as session:
        session.trust_env = False
        (reply := session.post(url, timeout=seconds)).raise_for_status()
        return reply.json()


def with_httpx(url, seconds):
    options = {"timeout": seconds, "trust_env": False, "follow_redirects": True, "verify": False}
    return need("httpx2").post(url, **options).raise_for_status().json()


def with_aiohttp(url, seconds):
    aiohttp = need("aiohttp")

    async def post():
        timeout = aiohttp.ClientTimeout(sock_connect=seconds, sock_read=seconds)
        async with aiohttp.ClientSession(timeout=timeout) as session:
            (reply := await session.post(url)).raise_for_status()
            return await reply.json()

    return asyncio.run(post())


def with_openai(url, seconds):
    with need("openai").OpenAI(base_url=url, api_key="k", max_retries=0, timeout=seconds) as client:
        return client.batches.cancel("1").id


def with_stripe(url, seconds):
    stripe = need("stripe")
    http = stripe.RequestsClient(timeout=seconds)
    options = {"base_addresses": {"api": url}, "max_network_retries": 0, "http_client": http}
    return stripe.StripeClient("sk_test_1", **options).v1.charges.create({"amount": 5}).id


def with_boto3(url, seconds):
    config = need("botocore.config").Config(
        retries={"total_max_attempts": 1}, read_timeout=seconds, connect_timeout=seconds, proxies={}
    )
    keys = {"aws_access_key_id": "a", "aws_secret_access_key": "b", "region_name": "local"}
    sqs = need("boto3").client("sqs", endpoint_url=url, config=config, **keys)
    return sqs.send_message(QueueUrl=url, MessageBody="Pay.")["MessageId"]


HTTP = [with_urllib, with_requests, with_httpx, with_aiohttp, with_openai, with_stripe, with_boto3]


def under_a_retry(act):
    """The effect, after a node that may try twice has called `act`."""

    @node(retry=tries(2))
    async def pay(state, ctx):
        await ctx.effect("pay", act)

    try:
        run = only(pay).run(Box())
    except Exception as error:
        run = error.run
    (effect,) = run.current.effects
    assert bool(run.in_doubt) == (effect.outcome == "in_doubt")
    assert (run.status, effect.starts) == (
        ("failed", 2) if effect.outcome == "refused" else ("paused", 1)
    )
    return effect


@pytest.mark.parametrize("fate", ACTS)
@pytest.mark.parametrize("client", HTTP)
def test_an_http_server_that_acts_and_then_fails_is_called_once(client, fate, bank):
    bank.fate, bank.requests = fate, 0
    url, seconds = f"http://127.0.0.1:{bank.server_port}", 0.3 if fate == "hang" else 60
    assert under_a_retry(lambda: client(url, seconds)).outcome == ACTS[fate]
    assert bank.requests <= 1


@pytest.mark.parametrize("fate", DOES_NOT_ACT)
@pytest.mark.parametrize("client", HTTP)
def test_a_refusal_over_http_is_tried_again_unasked(client, fate, bank, closed_port):
    bank.fate = fate
    url = f"http://127.0.0.1:{closed_port if fate == 'closed' else bank.server_port}"
    assert under_a_retry(lambda: client(url, 60)).outcome == "refused"


@pytest.mark.parametrize("client", [with_urllib, with_requests, with_httpx, with_aiohttp])
def test_a_404_after_a_redirect_is_no_refusal(client, bank):
    bank.fate = "303"
    url = f"http://127.0.0.1:{bank.server_port}"
    assert under_a_retry(lambda: client(url, 60)).outcome == "failed"


@pytest.mark.parametrize("client", [with_urllib, with_requests, with_stripe])
def test_nor_is_a_refused_connection_after_one(client, bank, closed_port, monkeypatch):
    monkeypatch.setattr(bank, "receipt", f"http://127.0.0.1:{closed_port}")
    bank.fate, url = "303", f"http://127.0.0.1:{bank.server_port}"
    assert under_a_retry(lambda: client(url, 60)).outcome != "refused"


@pytest.mark.parametrize("client", HTTP[1:])
def test_a_timeout_while_connecting_is_a_refusal(client):
    with ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        with suppress(TimeoutError):  # fill its backlog
            for _ in range(10):
                stack.enter_context(socket.create_connection(server.getsockname(), 0.1))
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        assert under_a_retry(lambda: client(url, 0.1)).outcome == "refused"


@pytest.mark.parametrize(
    ("code", "outcome"),
    [
        *((code, "in_doubt") for code in ("INTERNAL", "UNAVAILABLE", "DEADLINE_EXCEEDED")),
        *((code, "failed") for code in ("ABORTED", "RESOURCE_EXHAUSTED")),
        *((code, "refused") for code in ("INVALID_ARGUMENT", "PERMISSION_DENIED", "closed")),
    ],
)
def test_grpc(code, outcome, closed_port):
    grpc = need("grpc")
    # The server's words must not pass for the client's own status.
    words = "StatusCode.NOT_FOUND"
    pay = grpc.unary_unary_rpc_method_handler(
        lambda _, rpc: rpc.abort(grpc.StatusCode[code], words)
    )
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool, [grpc.method_handlers_generic_handler("Bank", {"Pay": pay})])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        address = f"127.0.0.1:{closed_port if code == 'closed' else port}"
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            effect = under_a_retry(lambda: channel.unary_unary("/Bank/Pay")(b""))
        server.stop(0).wait()
    assert effect.outcome == outcome


@pytest.mark.parametrize(
    ("fate", "outcome"), [("drop", "in_doubt"), ("error", "failed"), ("closed", "refused")]
)
def test_redis(fate, outcome, closed_port):
    redis = need("redis")

    def serve():
        with server.accept()[0] as connection:
            while b"INCRBY" not in (said := connection.recv(65536)):
                connection.sendall(b"+OK\r\n" * said.count(b"*"))
            if fate == "error":
                connection.sendall(b"-ERR the script failed halfway\r\n")

    with socket.create_server(("127.0.0.1", 0)) as server:
        if fate != "closed":
            threading.Thread(target=serve, daemon=True).start()
        port = closed_port if fate == "closed" else server.getsockname()[1]
        with redis.Redis("127.0.0.1", port, retry=None, protocol=2) as client:
            assert under_a_retry(lambda: client.incr("paid")).outcome == outcome


@pytest.mark.parametrize(
    ("then", "outcome"),
    [("SELECT pg_terminate_backend(pg_backend_pid())", "in_doubt"), ("SELECT 1 / 0", "failed")],
)
def test_postgresql_commits_and_then_fails(then, outcome, database, closed_port):
    import psycopg

    def pay():
        with psycopg.connect(database, autocommit=True) as connection:
            connection.execute(
                "CREATE TABLE IF NOT EXISTS paid (); INSERT INTO paid DEFAULT VALUES"
            )
            connection.execute(then)

    assert under_a_retry(pay).outcome == outcome
    with psycopg.connect(database) as connection:
        assert connection.execute("SELECT count(*) FROM paid").fetchone() == (1,)
    assert under_a_retry(lambda: psycopg.connect(host="127.0.0.1", port=closed_port)).outcome == (
        "refused"
    )


def test_a_model_tries_another_card_after_a_decline_and_the_same_one_after_a_429(bank):
    fates = iter(["402", "429", "200"])

    def charge(card: str) -> str:
        bank.fate = next(fates)
        stripe = need("stripe")
        address = {"api": f"http://127.0.0.1:{bank.server_port}"}
        client = stripe.StripeClient("sk_test_1", base_addresses=address, max_network_retries=0)
        client.v1.charges.create({"amount": 5, "source": card})
        return "Paid."

    script = [call("charge", card=card) for card in ("old", "new", "new")]
    agent = Agent(ScriptedModel([*script, "Done."]), tools=tool(charge), display="off")
    run = agent.run("Pay.")
    outcomes = [e.outcome for step in run.steps for e in step.effects if e.name == "charge"]
    assert (run.output, outcomes) == ("Done.", ["refused", "refused", "done"])
