"""Tools for testing nodes, graphs and agents. None of them needs pytest."""

from agentgraph.testing.cases import Case, CaseReport, CaseResult, arun_cases, run_cases
from agentgraph.testing.exploring.counterexample import Counterexample
from agentgraph.testing.exploring.crash_check import CrashReport, check_crashes
from agentgraph.testing.exploring.search import Exploration, explore
from agentgraph.testing.given import in_turn
from agentgraph.testing.paths import Route, covering_routes, run_graph
from agentgraph.testing.recorded import RecordedStep, Recorder
from agentgraph.testing.scripted import ScriptedModel, ScriptError, call, raw_call
from agentgraph.testing.single_node import NodeResult, agent_deps, agent_state, run_node

__all__ = [
    "Case",
    "CaseReport",
    "CaseResult",
    "Counterexample",
    "CrashReport",
    "Exploration",
    "NodeResult",
    "RecordedStep",
    "Recorder",
    "Route",
    "ScriptError",
    "ScriptedModel",
    "agent_deps",
    "agent_state",
    "arun_cases",
    "call",
    "check_crashes",
    "covering_routes",
    "explore",
    "in_turn",
    "raw_call",
    "run_cases",
    "run_graph",
    "run_node",
]
