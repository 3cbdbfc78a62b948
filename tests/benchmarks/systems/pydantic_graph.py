"""pydantic-graph, through its builder, with no instrumentation. Its steps are always async."""

from dataclasses import dataclass
from typing import Literal

from pydantic_graph import (
    BaseNode,
    End,
    GraphBuilder,
    GraphRunContext,
    StepContext,
    TypeExpression,
    reduce_list_append,
)

from tests.benchmarks import job as work


@dataclass
class Counter:
    limit: int
    count: int = 0


def loop_graph():
    g = GraphBuilder(name="loop", state_type=Counter, output_type=int, auto_instrument=False)

    @g.step
    async def ping(ctx: StepContext[Counter, None, object]) -> None:
        ctx.state.count += 1

    @g.step
    async def pong(ctx: StepContext[Counter, None, None]) -> int | Literal["again"]:
        ctx.state.count += 1
        return "again" if ctx.state.count < ctx.state.limit else ctx.state.count

    again = g.match(TypeExpression[Literal["again"]]).to(ping)
    g.add(
        g.edge_from(g.start_node).to(ping),
        g.edge_from(ping).to(pong),
        g.edge_from(pong).to(g.decision().branch(again).branch(g.match(int).to(g.end_node))),
    )
    return g.build()


def node_class_graph():
    """The same loop in its other documented style, where a node returns the next one."""
    g = GraphBuilder(
        name="loop", state_type=Counter, input_type=Ping, output_type=int, auto_instrument=False
    )
    g.add(g.node(Ping), g.node(Pong), g.edge_from(g.start_node).to(Ping))
    return g.build()


@dataclass
class Ping(BaseNode[Counter]):
    async def run(self, ctx: GraphRunContext[Counter]) -> "Pong":
        ctx.state.count += 1
        return Pong()


@dataclass
class Pong(BaseNode[Counter, None, int]):
    async def run(self, ctx: GraphRunContext[Counter]) -> Ping | End[int]:
        ctx.state.count += 1
        return Ping() if ctx.state.count < ctx.state.limit else End(ctx.state.count)


def loop(job, nodes):
    graph = loop_graph() if nodes == "steps" else node_class_graph()
    yield lambda: graph.run_sync(state=Counter(job.size), inputs=Ping())


def concurrent(job, nodes):
    graph = loop_graph() if nodes == "steps" else node_class_graph()

    def one_run():
        return graph.run(state=Counter(work.STEPS_PER_CONCURRENT_RUN), inputs=Ping())

    yield lambda: work.at_once(one_run, job.size)


def fan_out(job):
    g = GraphBuilder(name="fan", input_type=list[int], output_type=list[int], auto_instrument=False)

    @g.step
    async def square(ctx: StepContext[None, None, int]) -> int:
        return ctx.inputs * ctx.inputs

    collect = g.join(reduce_list_append, initial_factory=list[int])
    g.add(
        g.edge_from(g.start_node).map().to(square),
        g.edge_from(square).to(collect),
        g.edge_from(collect).to(g.end_node),
    )
    graph = g.build()
    yield lambda: sorted(graph.run_sync(inputs=list(range(job.size))))
