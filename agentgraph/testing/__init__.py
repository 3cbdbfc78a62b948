"""Tools for testing nodes, graphs and agents. None of them needs pytest."""

from agentgraph.testing.backtesting import abacktest, backtest
from agentgraph.testing.cases import arun_cases, run_cases
from agentgraph.testing.exploring.counterexample import Counterexample
from agentgraph.testing.exploring.crash_check import CrashReport, check_crashes
from agentgraph.testing.exploring.search import Exploration, explore
from agentgraph.testing.given import in_turn
from agentgraph.testing.judging import judge
from agentgraph.testing.paths import Route, covering_routes, run_graph
from agentgraph.testing.recorded import RecordedStep, Recorder
from agentgraph.testing.report import Case, CaseReport, CaseResult, Difference
from agentgraph.testing.scripted import ScriptedModel, ScriptError, call, raw_call
from agentgraph.testing.single_node import NodeResult, agent_deps, agent_state, run_hook, run_node
from agentgraph.view.actions import Action

__all__ = [
    "Action",
    "Case",
    "CaseReport",
    "CaseResult",
    "Counterexample",
    "CrashReport",
    "Difference",
    "Exploration",
    "NodeResult",
    "RecordedStep",
    "Recorder",
    "Route",
    "ScriptError",
    "ScriptedModel",
    "abacktest",
    "agent_deps",
    "agent_state",
    "arun_cases",
    "backtest",
    "call",
    "check_crashes",
    "covering_routes",
    "explore",
    "in_turn",
    "judge",
    "raw_call",
    "run_cases",
    "run_graph",
    "run_hook",
    "run_node",
]
