"""LlamaIndex's workflows, with the count in their events."""

from workflows import Workflow, step
from workflows.events import Event, StartEvent, StopEvent

from tests.benchmarks import job as work


class Ping(Event):
    count: int
    limit: int


class Pong(Event):
    count: int
    limit: int


class Loop(Workflow):
    @step
    async def ping(self, ev: StartEvent | Ping) -> Pong:
        return Pong(count=ev.count + 1, limit=ev.limit)

    @step
    async def pong(self, ev: Pong) -> Ping | StopEvent:
        count = ev.count + 1
        return Ping(count=count, limit=ev.limit) if count < ev.limit else StopEvent(result=count)


def counter(limit):
    workflow = Loop(timeout=None)

    async def one_run():
        return await workflow.run(count=0, limit=limit)

    return one_run


def loop(job):
    one_run = counter(job.size)
    yield lambda: work.at_once(one_run, 1)[0]


def concurrent(job):
    one_run = counter(work.STEPS_PER_CONCURRENT_RUN)
    yield lambda: work.at_once(one_run, job.size)
