"""Microsoft's Agent Framework. A workflow holds one run at a time, so each run builds its own."""

from agent_framework import WorkflowBuilder, WorkflowContext, executor

from tests.benchmarks import job as work


def counter(limit):
    @executor(id="ping")
    async def ping(count: int, ctx: WorkflowContext[int]) -> None:
        await ctx.send_message(count + 1)

    @executor(id="pong")
    async def pong(count: int, ctx: WorkflowContext[int, int]) -> None:
        await (ctx.send_message if count + 1 < limit else ctx.yield_output)(count + 1)

    async def one_run():
        builder = WorkflowBuilder(start_executor=ping, max_iterations=limit + 1)
        workflow = builder.add_edge(ping, pong).add_edge(pong, ping).build()
        return (await workflow.run(0)).get_outputs()[0]

    return one_run


def loop(job):
    one_run = counter(job.size)
    yield lambda: work.at_once(one_run, 1)[0]
