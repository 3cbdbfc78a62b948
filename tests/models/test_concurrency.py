"""A model's `concurrency`, and holding back after a 429."""

import asyncio
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from tenacity import Retrying, stop_after_attempt

from agentgraph import Agent, ModelError
from agentgraph.journal.events import Progress
from agentgraph.models import OpenAIChat, Request
from tests.loopback import PATIENCE, Response, chunk, completion, error_response, event
from tests.models.asking import HELLO, ask, chat, error_of


class ThreeAtOnce:
    """Answers a fourth request with a 429. A request counts until its reply's last piece."""

    def __init__(self):
        self.open = self.most = self.refused = 0
        self.changed = threading.Condition()

    def __call__(self, request):
        with self.changed:
            if self.open == 3:
                self.refused += 1
                return error_response(429)
            self.open += 1
            self.most = max(self.most, self.open)
            self.changed.notify_all()
        return Response(self.pieces())

    def pieces(self):
        yield event(chunk(content="o"))
        time.sleep(0.02)
        with self.changed:
            self.changed.wait_for(lambda: self.most == 3, PATIENCE)
            self.open -= 1
        yield event(chunk("stop", content="k"))


def test_forty_users_on_threads_and_loops_stay_within_three_requests(server):
    server.then = limit = ThreeAtOnce()
    model = chat(server, concurrency=3)

    def agent():
        return Agent(model, display="off")

    def streamed():
        list(stream := agent().stream("Hi."))
        return [stream.run]

    async def on_a_loop():
        async def astreamed():
            async for _ in (stream := agent().astream("Hi.")):
                pass
            return stream.run

        return await asyncio.gather(*(f() for f in [astreamed, lambda: agent().arun("Hi.")] * 5))

    users = [lambda: [agent().run("Hi.")], streamed] * 10 + [lambda: asyncio.run(on_a_loop())] * 2
    with ThreadPoolExecutor(len(users)) as pool:
        outputs = [run.output for runs in pool.map(lambda user: user(), users) for run in runs]
    assert (outputs, limit.most, limit.refused) == (["ok"] * 40, 3, 0)


def test_a_stream_that_is_not_being_read_keeps_no_slot(server):
    def slowly():
        yield event(chunk(content="o"))
        is_read.wait(PATIENCE)
        yield event(chunk("stop", content="k"))

    is_read, model = threading.Event(), chat(server, concurrency=1)
    server.play(Response(slowly()), completion("inner"))
    stream = Agent(model, display="off").stream("Hi.")
    next(e for e in stream if isinstance(e, Progress) and getattr(e.data, "text", "") == "o")
    is_read.set()
    assert Agent(model, display="off").run("Meanwhile.").output == "inner"
    list(stream)
    assert stream.run.output == "ok"


def test_a_cancel_frees_a_slot_and_a_place_in_the_line(server):
    arrived, over = threading.Event(), threading.Event()
    server.play(lambda _: arrived.set() or (over.wait(PATIENCE) and completion("late")))
    server.then, model = completion("ok"), chat(server, concurrency=1)

    async def main():
        sent, waiting, last = (asyncio.create_task(model.generate(Request([HELLO]))) for _ in "abc")
        await asyncio.to_thread(arrived.wait, PATIENCE)
        waiting.cancel()
        sent.cancel()
        return await asyncio.wait_for(last, PATIENCE / 2)

    assert (asyncio.run(main()).message.text, len(server.requests)) == ("ok", 2)
    over.set()


def test_an_error_frees_the_slot(server):
    server.play(error_response(400), Response("{", cut=True), completion("ok"))
    model = chat(server, concurrency=1)
    assert error_of(model).status == 400 and error_of(model).retryable
    assert ask(model).message.text == "ok"


@pytest.mark.parametrize("concurrency", [None, 5])
def test_while_one_request_waits_out_a_429_no_other_starts(server, concurrency):
    def sleep(seconds):
        is_waiting.set()
        time.sleep(seconds)

    times, is_waiting = [], threading.Event()
    limited = error_response(429, headers={"retry-after-ms": "800"})
    server.then = lambda _: (
        times.append(time.monotonic()) or (completion("ok") if times[1:] else limited)
    )
    policy = Retrying(stop=stop_after_attempt(2), sleep=sleep)
    model = chat(server, concurrency=concurrency, retry=policy)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(ask, model)
        is_waiting.wait(PATIENCE)
        assert ask(model).message.text == first.result().message.text == "ok"
    assert times[1] - times[0] >= 0.8


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_process_has_slots_of_its_own(server):
    server.then, model = completion("ok"), chat(server, concurrency=1)
    ask(model)
    if not (child := os.fork()):
        try:
            asyncio.run(asyncio.wait_for(model.generate(Request([HELLO])), PATIENCE))
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert len(server.requests) == 2


@pytest.mark.parametrize("bad", [0, -1, 1.5, True, "3"])
def test_a_bad_number_is_refused(bad):
    with pytest.raises(ModelError, match="concurrency"):
        OpenAIChat(concurrency=bad)
