"""The limit on a run's unread events."""

import pytest

from agentgraph import END, Client, ConflictError, Graph, Worker
from tests.kit import Box

MIB = "x" * 2**20


async def listen(state, ctx):
    state.count += len(await ctx.receive("part", str)) // len(MIB)
    return "more"


graph = Graph(Box, {listen: {"more": listen, None: END}})


@pytest.mark.parametrize("way", ["graph", "store", "client and worker"])
def test_unread_events_stop_at_the_limit_but_never_keep_out_the_awaited_one(store, way):
    def send(name, value):
        if way == "graph":
            graph.send(id, name, value, store=store)
        elif way == "store":
            store.send(id, name, value)
        else:
            Client(store).send(id, name, value)
            Worker(graph, store=store).serve(once=True)

    id = graph.run(Box(), store=store).id
    for number in range(15):
        send(f"junk {number}", MIB)
    with pytest.raises(ConflictError, match="limit of 16 MiB"):
        send("junk", MIB)
    send("junk", "small")
    send("part", MIB)
    Worker(graph, store=store).serve(once=True)
    run = store.load(id)
    assert (run.state["count"], len(run.record.mailbox.unread())) == (1, 16)


def test_events_that_were_read_do_not_count_and_awaited_ones_have_a_limit_too(store):
    id = graph.run(Box(), store=store).id
    for _ in range(2):
        for _ in range(3):
            store.send(id, "part", 8 * MIB)
        with pytest.raises(ConflictError, match="unread events"):
            store.send(id, "part", 8 * MIB)
        Worker(graph, store=store).serve(once=True)
    assert store.load(id).state["count"] == 48
