"""Burr, with no tracker. An application holds one run, so each run builds one on a shared graph."""

import sys

from tests.benchmarks import job as work

# Burr imports these libraries if it finds them. It should not pay for what its rivals installed.
for plugin in ("langchain", "pandas", "pydantic"):
    sys.modules[f"burr.integrations.serde.{plugin}"] = None

from burr.core import ApplicationBuilder, GraphBuilder, Result, State, action, default, when  # noqa: E402


def ping(state: State) -> State:
    return state.update(count=state["count"] + 1)


def pong(state: State) -> State:
    count = state["count"] + 1
    return state.update(count=count, done=count >= state["limit"])


def loop_graph(first=ping, second=pong):
    # `when` on a flag is Burr's cheapest condition: `expr` evaluates text at every step.
    return (
        GraphBuilder()
        .with_actions(
            ping=action(reads=["count"], writes=["count"])(first),
            pong=action(reads=["count", "limit"], writes=["count", "done"])(second),
            end=Result("count"),
        )
        .with_transitions(
            ("ping", "pong"), ("pong", "end", when(done=True)), ("pong", "ping", default)
        )
        .build()
    )


def builder(graph, entry, **state):
    return ApplicationBuilder().with_graph(graph).with_entrypoint(entry).with_state(**state)


def loop(job):
    graph = loop_graph()

    def count():
        application = builder(graph, "ping", count=0, limit=job.size).build()
        return application.run(halt_after=["end"])[2]["count"]

    yield count


def concurrent(job, nodes):
    graph = loop_graph(*work.in_style(nodes, ping, pong))

    async def one_run():
        application = builder(graph, "ping", count=0, limit=work.STEPS_PER_CONCURRENT_RUN).build()
        return (await application.arun(halt_after=["end"]))[2]["count"]

    yield lambda: work.at_once(one_run, job.size)


def history(job, setup):
    from burr.core.persistence import SQLitePersister

    @action(reads=["messages"], writes=["messages", "done"])
    def speak(state: State) -> State:
        number = len(state["messages"])
        return state.append(messages=work.message_dict(number)).update(done=number + 1 >= job.size)

    graph = (
        GraphBuilder()
        .with_actions(speak=speak, end=Result("done"))
        .with_transitions(("speak", "end", when(done=True)), ("speak", "speak", default))
        .build()
    )
    persister = SQLitePersister.from_values(job.database)
    if setup == "tuned":
        persister.connection.executescript(work.FEW_FSYNCS)
    persister.initialize()

    def chat():
        application = builder(graph, "speak", messages=[]).with_state_persister(persister).build()
        return work.contents(application.run(halt_after=["end"])[2]["messages"])

    yield chat
    persister.cleanup()
