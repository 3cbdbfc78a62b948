"""Random, unchanged code is never asked about a doubt, and does each thing once."""

import asyncio
from collections import Counter
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from agentgraph import END, Graph, node, open_store
from agentgraph.api import verbs
from agentgraph.engine.hooks import Hooks
from tests.engine.random_graphs import fork
from tests.kit import Box, only, tries

LEAVES = ["effect", "read", "ask", "refused", "handled", "alerted", "nap"]
FORKS = ["in turn", "gather", "limited", "task group", "asyncio.gather", "child"]
programs = st.recursive(
    st.sampled_from(LEAVES),
    lambda parts: st.tuples(st.sampled_from(FORKS), st.lists(parts, min_size=1, max_size=3)),
    max_leaves=10,
)


class Shuffling(Hooks):
    def __init__(self, seed):
        self.seed = seed

    def branch_order(self, branches):
        return Random(self.seed).sample(range(branches), branches)


def build(steps, done):
    refused = set()

    async def act(name, refusals=0):
        await asyncio.sleep(0)
        if refusals > 1 or (refusals and name not in refused):
            refused.add(name)
            raise ConnectionRefusedError(name)
        done[name] += 1

    async def do(program, name, ctx):
        match program:
            case "effect" | "read" | "refused":
                await ctx.effect(
                    name, act, name, program == "refused", idempotent=program == "read"
                )
            case "ask":
                await ctx.ask(name, "Go?", answer=bool)
            case "nap":
                await asyncio.sleep(0.001)
            case "handled":
                try:
                    await ctx.effect(name, act, name, 2)
                except OSError:
                    await ctx.effect(f"{name} backup", act, f"{name} backup")
            case "alerted":
                try:
                    await ctx.effect(name, act, name, 1)
                except OSError:
                    await ctx.effect(f"{name} alert", act, f"{name} alert")
                    raise
            case ("child", parts):
                await ctx.call(name, only(as_node(("in turn", parts), name)), Box())
            case (how, parts):
                await fork(
                    how,
                    [lambda p=p, i=i: do(p, f"{name}.{i}", ctx) for i, p in enumerate(parts)],
                    ctx,
                )

    def as_node(program, name):
        async def fn(state, ctx):
            await do(program, name, ctx)

        return node(fn, name=f"n{name}", retry=tries(30))

    nodes = [as_node(program, str(i)) for i, program in enumerate(steps)]
    return Graph(Box, dict(zip(nodes, [*nodes[1:], END], strict=True)))


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(programs, min_size=1, max_size=2), st.integers(0, 99))
def test_pauses_and_refused_connections_raise_no_doubt(steps, seed):
    random = Random(seed)
    done = Counter()
    graph = build(steps, done)
    run = verbs.start(graph.plan, Box(), None, open_store(), 100, hooks=Shuffling(seed)).wait()
    for _ in range(50):
        if run.status == "done":
            break
        assert [q.prompt for q in run.questions if q.in_doubt] == []
        job = verbs.resume(
            graph.plan, run, {random.choice(run.questions).id: True}, None, None, None
        )
        job.hooks = Shuffling(seed)
        run = job.wait()
    assert (run.status, run.in_doubt) == ("done", [])
    assert set(done.values()) <= {1}
