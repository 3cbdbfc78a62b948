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
    "keyed",
    "again",
    "new events",
    "deadline",
]
FORKS = ["in turn", "gather", "limited", "task group", "asyncio.gather", "child", "race"]


class Ledger:
    def __init__(self):
        self.done, self.looks, self.keys = Counter(), 0, set()

    def act(self, name: str, note: str = "") -> str:
        self.done[name] += 1
        return name

    def act_elsewhere(self, name: str) -> str:
        return self.act(name)

    def act_once(self, name: str, key: str) -> str:
        if key not in self.keys:
            self.keys.add(key)
            self.act(name)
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
            await ctx.effect(name, ledger.look, read_only=True)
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
                await ctx.effect(f"{name} backup", ledger.act_elsewhere, name)
        case "shrug":
            with suppress(Exception):
                await ctx.effect(name, ledger.act, name)
        case "alert":
            try:
                await ctx.effect(name, ledger.act, name)
            except OSError:
                await ctx.effect(f"{name} alert", ledger.act, f"{name} alert")
                raise
        case "keyed":
            key = ctx.idempotency_key(name)
            await ctx.effect(name, ledger.act_once, name, key, idempotent=True)
        case "again":  # a retry written by hand
            try:
                await ctx.effect(name, ledger.act, name)
            except Exception:
                await ctx.effect(f"{name} again", ledger.act, name)
        case "new events":
            await ctx.receive_new(name, int)
        case "deadline":
            await ctx.race(**{f"{name} done": do("effect", name, ctx), "late": ctx.sleep(name, 30)})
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
    elif how == "race":
        await ctx.race(**{f"branch {i}": branch() for i, branch in enumerate(branches)})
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
            **({Exception: fn} if way == "loop" else {Exception: to} if way == "skip" else {}),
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


def names_of(part, name, *kinds, in_races=True):
    if isinstance(part, str):
        return [name] * (part in kinds)
    inners = enumerate(part[1] if in_races or part[0] != "race" else ())
    return [n for i, p in inners for n in names_of(p, f"{name}.{i}", *kinds, in_races=in_races)]


def options_for(steps):
    """The arguments of `explore` that hold such a graph to the rules."""
    graph = build(steps)
    renamed = Graph(Box, graph.table, deps=Ledger, name="another")
    needed = [
        n
        for i, (part, way) in enumerate(steps)
        if way != "skip"
        for n in names_of(part, str(i), "effect", "keyed", "again", in_races=False)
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
        n: [1]
        for i, (part, _) in enumerate(steps)
        for n in names_of(part, str(i), "receive", "new events")
    }
    return {
        "subject": graph,
        "given": Box(),
        "make_deps": Ledger,
        "invariant": keeps_the_rules,
        "events": events,
    }


def main(graphs="40"):
    counts = Counter()
    warnings.simplefilter("ignore")
    for seed in range(int(graphs)):
        try:
            report = explore(
                **options_for(steps := random_steps(seed, 4)),
                max_trials=1000,
                max_seconds=3600,
            )
        except AssertionError as error:
            print(f"Seed {seed}: {steps}\n{error}", flush=True)
            counts["failures"] += 1
        else:
            counts.update(graphs=1, complete=report.complete, schedules=report.trials)
    print(dict(counts))
    sys.exit(counts["failures"])


if __name__ == "__main__":
    main(*sys.argv[1:])
