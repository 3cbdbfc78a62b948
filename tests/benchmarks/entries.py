"""The systems, and an entry: one system's way to do one workload."""

from dataclasses import dataclass, field
from importlib.util import find_spec

OURS = "agentgraph"
FLOOR = "floor"
# Each system, and the package that must be there for it to run.
SYSTEMS = {
    OURS: "agentgraph",
    FLOOR: "openai",
    "Burr": "burr",
    "pydantic-graph": "pydantic_graph",
    "LangGraph": "langgraph",
    "LangChain": "langchain",
    "openai-agents": "agents",
    "pydantic-ai": "pydantic_ai",
    "DBOS": "dbos",
    "ADK": "google.adk",
    "Agent-Framework": "agent_framework",
    "LlamaIndex": "workflows",
}


def is_installed(system):
    package = SYSTEMS[system]
    return bool(find_spec(package.partition(".")[0]) and find_spec(package))


@dataclass(frozen=True)
class Entry:
    """`function` is in the system's file in `systems/`, unless `file` names another."""

    system: str
    function: str
    variant: str = ""
    options: dict = field(default_factory=dict, hash=False)
    file: str = ""

    @property
    def label(self):
        return f"{self.system}, {self.variant}" if self.variant else self.system

    @property
    def address(self):
        """What a worker needs to find and call it."""
        module = f"tests.benchmarks.systems.{self.file or self.system.lower().replace('-', '_')}"
        return {"module": module, "function": self.function, "options": self.options}


def at_scale(function, **options):
    """An entry for one of the jobs that only we run."""
    variant = ", ".join(f"{name}: {value}" for name, value in options.items())
    return Entry(OURS, function, variant, options, "agentgraph_at_scale")
