"""agentgraph's jobs that no peer runs: large states, graphs, toolboxes, journals and crowds."""

import asyncio
import gc
import time
from functools import partial
from typing import Literal

from pydantic import BaseModel, model_validator

from agentgraph import END, Context, Graph, Log, node, open_store, tool
from agentgraph.models import Message
from tests.benchmarks import job as work
from tests.benchmarks.memory import resident
from tests.benchmarks.systems.agentgraph import (
    Counter,
    chat_parts,
    loop_graph,
    new_agent,
    ping,
    pong,
)

HEARTBEAT_SECONDS = 0.005


class Archive(Counter):
    records: list[dict[str, str]]


class CheckedArchive(Archive):
    @model_validator(mode="after")
    def stays_within_the_limit(self):
        if self.count > self.limit:
            raise ValueError("The count is past its limit.")
        return self


def large_state(job, validator, timed):
    """A loop beside `size` KB that no step touches. `timed` is its "steps" or its "whole run"."""

    def timed_pong(counter: Counter) -> Literal["again", "done"]:
        label = pong(counter)
        if counter.count == 2:
            job.stopwatch.start()
        if label == "done":
            job.stopwatch.stop()
        return label

    state_type = CheckedArchive if validator else Archive
    graph = loop_graph(ping, timed_pong if timed == "steps" else pong, state_type)
    records = [work.message_dict(number) for number in range(job.size)]
    state = state_type(limit=work.STEPS_BESIDE_LARGE_STATE, records=records)
    yield lambda: work.contents(graph.run(state).state.records)


class Room(BaseModel):
    messages: Log[dict[str, str]]


class Rooms(Counter):
    rooms: dict[str, Room] = {"lobby": Room(messages=[])}


def nested_history(job):
    """A history in a model in a dict."""

    def speak(state: Rooms) -> Literal["again", "done"]:
        state.rooms["lobby"].messages.append(work.message_dict(state.count))
        return pong(state)

    graph = Graph(Rooms, {speak: {"again": speak, "done": END}})
    with open_store(job.database) as store:
        run = partial(graph.run, Rooms(limit=job.size), store=store, max_steps=job.size)
        yield lambda: work.contents(run().state.rooms["lobby"].messages)


def many_events(job):
    """One run that is woken by `size` events, one at a time."""

    async def listen(counter: Counter, ctx: Context[None]) -> Literal["again", "done"]:
        await ctx.receive("tick", bool)
        return pong(counter)

    def send_all():
        run = graph.run(Counter(limit=job.size), store=store, max_steps=job.size)
        while run.status != "done":
            run = graph.send(run.id, "tick", True, store=store)
        return run.state.count

    graph = Graph(Counter, {listen: {"again": listen, "done": END}})
    with open_store(job.database) as store:
        yield send_all


def long_chain(job):
    def build_and_run():
        nodes = [node(ping, name=f"ping_{number}") for number in range(job.size)]
        graph = Graph(Counter, dict(zip(nodes, [*nodes[1:], END], strict=True)))
        return graph.run(Counter(limit=job.size)).state.count

    yield build_and_run


def many_tools(job):
    def build_and_run():
        spares = [tool(work.add, name=f"spare_{number}") for number in range(job.size - 1)]
        return new_agent(job.url, [work.add, *spares]).run(work.query(work.TURNS)).output

    yield build_and_run


def long_conversation(job):
    """Turns that follow `size` messages. The agent has sent them once, as in a real conversation."""
    roles = ("user", "assistant")
    messages = [Message(roles[n % 2], text) for n, text in enumerate(work.texts(job.size))]
    agent = new_agent(job.url, messages=messages)
    agent.run(work.query(1))
    yield lambda: agent.run(work.query(work.FEW_TURNS)).output


def long_run(job, verb):
    """Load, resume or replay a stored run that added `size` messages and then asked a question."""
    chat_type, speak, texts_of = chat_parts("messages")

    async def confirm(chat: chat_type, ctx: Context[None]) -> None:
        await ctx.ask("confirm", "Finish?", answer=bool)

    graph = Graph(chat_type, {speak: {"again": speak, "done": confirm}, confirm: END})
    with open_store(job.database) as store:
        run = graph.run(chat_type(limit=job.size), store=store, max_steps=job.size + 1)
    run_id, answers = run.id, {run.questions[0].id: True}
    del run
    with open_store(job.database) as store:
        if verb == "load":
            yield lambda: texts_of(graph.load(run_id, store=store))
        elif verb == "resume":
            yield lambda: texts_of(graph.resume(run_id, answers, store=store))
        else:
            finished = graph.resume(run_id, answers, store=store)
            yield lambda: texts_of(graph.replay(finished))


def finished_runs(job, durable):
    """Notes the resident memory after a tenth of `size` short runs, and after all."""
    graph = loop_graph()

    def finish_all(store):
        finished = 0
        for note, goal in (("early", job.size // 10), ("late", job.size)):
            while finished < goal:
                finished += graph.run(Counter(limit=2), store=store).status == "done"
            gc.collect()
            job.notes[note] = resident()
        return finished

    with open_store(job.database) as sqlite:
        yield lambda: finish_all(sqlite if durable else None)


def crowd(job, durable, collects=True):
    """`size` agents at once on one store. Notes their effects and how late the loop ever was."""
    lags = [0]

    async def heartbeat():
        while True:
            due = time.perf_counter() + HEARTBEAT_SECONDS
            await asyncio.sleep(HEARTBEAT_SECONDS)
            lags.append(time.perf_counter() - due)

    async def converse(agents):
        beating, tasks = asyncio.create_task(heartbeat()), []
        for agent in agents:
            tasks.append(asyncio.create_task(agent.arun(work.query(work.FEW_TURNS))))
            # They arrive one by one. Started in one turn of the loop, they would be its worst lag.
            await asyncio.sleep(0)
        runs = await asyncio.gather(*tasks)
        beating.cancel()
        job.notes["lag"] = max(lags)
        job.notes["usual_lag"] = sorted(lags)[len(lags) // 2]
        job.notes["effects"] = sum(len(step.effects) for run in runs for step in run.steps)
        return [run.output for run in runs]

    with open_store(job.database if durable else ":memory:") as store:
        agents = [new_agent(job.url, store=store) for _ in range(job.size)]
        if not collects:
            gc.disable()
        yield lambda: asyncio.run(converse(agents))
        gc.enable()
