"""Random graphs, explored against the rules for repeats: python -m tests.engine.random_graphs [COUNT]"""

import asyncio
import sys
import warnings
from collections import Counter
from contextlib import suppress
from random import Random
from uuid import uuid4

from agentgraph import END, DriftError, Graph, node
from agentgraph.testing import explore
from tests.kit import Box, only, tries

LEAVES = [
    "effect",
    "effect",
    "read",
    "ask",
    "sleep",
    "receive",
    "fresh arguments",
    "fall back",
    "shrug",
    "alert",
]
FORKS = ["in turn", "gather", "limited", "task group", "asyncio.gather", "child"]


class Ledger:
    def __init__(self):
        self.done, self.looks = Counter(), 0

    def act(self, name: str, note: str = "") -> str:
        self.done[name] += 1
        return name

    def look(self) -> None:
        self.looks += 1


def program(chance, leaves):
    if leaves == 1 and chance.random() < 0.85:
        return chance.choice(LEAVES)
    first = chance.randint(1, max(leaves - 1, 1))
    return chance.choice(FORKS), [program(chance, n) for n in (first, leaves - first) if n]


async def do(part, name, ctx):
    ledger = ctx.deps
    match part:
        case "effect":
            await ctx.effect(name, ledger.act, name)
        case "read":
            await ctx.effect(name, ledger.look, idempotent=True)
        case "ask":
            await ctx.ask(name, "Go?", answer=bool)
        case "sleep":
            await ctx.sleep(name, 60)
        case "receive":
            with suppress(TimeoutError):
                await ctx.receive(name, int, timeout=60)
        case "fresh arguments":
            await ctx.effect(name, ledger.act, name, str(uuid4()))
        case "fall back":
            try:
                await ctx.effect(name, ledger.act, name)
            except ConnectionRefusedError:
                await ctx.effect(f"{name} backup", ledger.act, name)
        case "shrug":
            with suppress(OSError):
                await ctx.effect(name, ledger.act, name)
        case "alert":
            try:
                await ctx.effect(name, ledger.act, name)
            except OSError:
                await ctx.effect(f"{name} alert", ledger.act, f"{name} alert")
                raise
        case "changing key":  # as if a deploy had renamed it
            await ctx.effect(f"{name} {ledger.done[name]}", ledger.act, name)
        case ("child", parts):
            await ctx.call(
                name, only(as_node(("in turn", parts), name), deps=Ledger, name=name), Box()
            )
        case (how, parts):
            await fork(
                how, [lambda p=p, i=i: do(p, f"{name}.{i}", ctx) for i, p in enumerate(parts)], ctx
            )


async def fork(how, branches, ctx):
    if how == "in turn":
        for branch in branches:
            await branch()
    elif how == "task group":
        async with asyncio.TaskGroup() as group:
            for branch in branches:
                group.create_task(branch())
    elif how == "asyncio.gather":
        await asyncio.gather(*(branch() for branch in branches))
    else:
        await ctx.gather(*(branch() for branch in branches), limit=1 if how == "limited" else None)


def as_node(part, name, **options):
    async def fn(state, ctx):
        await do(part, name, ctx)

    return node(fn, name=f"n{name}", **options)


def build(steps):
    """A line of nodes. Each step is a program, and what its node does about an error."""
    nodes = [
        as_node(part, str(i), retry=tries(2) if way == "retry" else None)
        for i, (part, way) in enumerate(steps)
    ]
    table = {
        fn: {
            None: to,
            **({OSError: fn} if way == "loop" else {OSError: to} if way == "skip" else {}),
        }
        for fn, to, (_, way) in zip(nodes, [*nodes[1:], END], steps, strict=True)
    }
    return Graph(Box, table, deps=Ledger, name="random")


def random_steps(seed, most_leaves=3):
    chance = Random(seed)
    leaves = chance.randint(1, most_leaves)
    first = chance.randint(1, leaves)
    parts = [program(chance, n) for n in (first, leaves - first) if n]
    # To loop back after the second bank has timed out is a bug of the graph's own.
    ways = [["fail", "retry", "skip", *["loop"] * ("fall back" not in str(part))] for part in parts]
    return [(part, chance.choice(own)) for part, own in zip(parts, ways, strict=True)]


def names_of(part, name, kind):
    if isinstance(part, str):
        return [name] * (part == kind)
    return [n for i, inner in enumerate(part[1]) for n in names_of(inner, f"{name}.{i}", kind)]


def options_for(steps):
    """The arguments of `explore` that hold such a graph to the rules."""
    graph = build(steps)
    renamed = Graph(Box, graph.table, deps=Ledger, name="another")
    needed = [
        n
        for i, (part, way) in enumerate(steps)
        if way != "skip"
        for n in names_of(part, str(i), "effect")
    ]

    def keeps_the_rules(run, ledger):
        allowed = sum(
            q.answer == "retry" and "passed_over" in q.about
            for q in run.record.questions.values()
            if q.in_doubt
        )
        assert ledger.done.total() - len(ledger.done) <= allowed, f"repeated: {dict(ledger.done)}"
        assert run.status != "done" or ledger.done.keys() >= set(needed), "an effect was lost"
        if run.status == "paused":
            with suppress(DriftError):
                raise AssertionError(f"another graph could go on with {renamed.load(run)}")

    events = {
        n: [1] for i, (part, _) in enumerate(steps) for n in names_of(part, str(i), "receive")
    }
    return {
        "subject": graph,
        "given": Box(),
        "make_deps": Ledger,
        "invariant": keeps_the_rules,
        "events": events,
    }


def main(graphs="100"):
    counts = Counter()
    warnings.simplefilter("ignore")
    for seed in range(int(graphs)):
        try:
            report = explore(**options_for(steps := random_steps(seed, 4)), max_trials=3000)
        except AssertionError as error:
            print(f"Seed {seed}: {steps}\n{error}")
            counts["failures"] += 1
        else:
            counts.update(graphs=1, complete=report.complete, schedules=report.trials)
    print(dict(counts))
    sys.exit(counts["failures"])


if __name__ == "__main__":
    main(*sys.argv[1:])
