"""The workloads that we run beside the peers: who takes part, and the goals."""

from collections.abc import Callable
from dataclasses import dataclass

from tests.benchmarks import job
from tests.benchmarks.entries import FLOOR, OURS, Entry
from tests.benchmarks.goals import Faster, FileUnder


@dataclass(frozen=True)
class Workload:
    """Times are shown in `unit`, and divided by the size if `per` names what the size counts."""

    title: str
    size: int
    expected: Callable
    entries: list
    goals: list
    unit: str = "ms"
    per: str = ""
    rounds: int = 1
    shows: tuple = ()
    new_process: bool = False


def entries(function, *systems, **variants):
    """An entry for each system. A keyword argument makes one for each of an option's values."""
    options = [(name, value) for name, values in variants.items() for value in values]
    return [
        Entry(system, function, f"{name}: {value}" if name else "", {name: value} if name else {})
        for system in systems
        for name, value in options or [(None, None)]
    ]


STYLES = ["async", "sync"]
LOOPS = [
    *entries("loop", OURS, "Burr"),
    *entries("loop", "pydantic-graph", nodes=["steps", "classes"]),
    *entries("loop", "LangGraph"),
]

WORKLOADS = {
    **{
        name: Workload(
            f"{{size}} {style} chat turns in {job.THREADS} threads, on SQLite",
            200,
            job.chat_answers,
            entries("chat", OURS, "LangGraph", "openai-agents", calls=[style]),
            [Faster(4, "LangGraph"), Faster(2, "openai-agents"), FileUnder(1.2)],
            per="turn",
            shows=("stored",),
        )
        for name, style in {"chat": "sync", "async-chat": "async"}.items()
    },
    "loop": Workload(
        "Two-node loop of {size:,} steps, in memory",
        2_000,
        int,
        [*LOOPS, *entries("loop", "ADK", "Agent-Framework", "LlamaIndex", FLOOR)],
        [Faster(6, "Burr"), Faster(20, "LangGraph")],
        unit="µs",
        per="step",
    ),
    "history": Workload(
        "{size:,} steps that each add a 1 KB message, on SQLite",
        1_000,
        job.texts,
        [
            *entries("history", OURS, items=job.KINDS_OF_ITEM),
            *entries("history", "Burr", setup=["default", "tuned"]),
            *entries("history", "LangGraph", setup=["default", "delta channel", "tuned"]),
            *entries("history", FLOOR, synchronous=["normal", "full"]),
        ],
        [
            Faster(20, "Burr"),
            Faster(8, "LangGraph"),
            Faster(25, "LangGraph", "setup: default"),
            FileUnder(3),
        ],
        unit="µs",
        per="step",
        shows=("file", "fsyncs"),
    ),
    "effects": Workload(
        "{size:,} durable effects, on SQLite",
        500,
        job.answer,
        entries("effects", OURS, "DBOS", FLOOR),
        [Faster(3, "DBOS")],
        unit="µs",
        per="effect",
    ),
    "tool-loop": Workload(
        "{size}-turn tool loop over loopback HTTP",
        job.TURNS,
        job.answer,
        [
            *entries("tool_loop", OURS, "openai-agents", "pydantic-ai", tool=STYLES),
            *entries("tool_loop", "LangChain"),
            *entries("tool_loop", FLOOR, sdk=["create", "post"]),
        ],
        [Faster(3)],
        per="turn",
        rounds=5,
    ),
    "concurrent": Workload(
        f"{{size:,}} concurrent {job.STEPS_PER_CONCURRENT_RUN}-step runs",
        1_000,
        lambda size: [job.STEPS_PER_CONCURRENT_RUN] * size,
        [
            *entries("concurrent", OURS, "Burr", nodes=STYLES),
            Entry("Burr", "concurrent", "with plugins", {"nodes": "async"}, "burr_with_plugins"),
            *entries("concurrent", "pydantic-graph", nodes=["classes"]),
            *entries("concurrent", "LangGraph", nodes=["async"]),
            *entries("concurrent", "LlamaIndex", FLOOR),
        ],
        [Faster(5, "Burr")],
        shows=("peak",),
    ),
    "fan-out": Workload(
        "{size:,}-way fan-out",
        1_000,
        job.squares,
        [
            *entries("fan_out", OURS, branches=["effects", "graphs"]),
            *entries("fan_out", "pydantic-graph", FLOOR),
            *entries("fan_out", "LangGraph", nodes=STYLES),
        ],
        [Faster(3, "pydantic-graph"), Faster(3, "LangGraph")],
        rounds=2,
    ),
    "start": Workload(
        "New process: import, build, run {size} steps",
        10,
        int,
        [
            *LOOPS,
            Entry("Burr", "loop", "with plugins", file="burr_with_plugins"),
            Entry(FLOOR, "loop_after_imports", "define one pydantic model"),
        ],
        [Faster(1, "pydantic-graph")],
        new_process=True,
    ),
}
