import ast
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "agentgraph"
LAYERS = [
    {"__init__", "__main__"},
    {"cli"},
    {"ui", "distributed", "testing", "pytest_plugin"},
    {"targets", "target_code"},
    {"agent"},
    {"tools"},
    {"models"},
    {"api"},
    {"view"},
    {"runtime"},
    {"stores"},
    {"journal"},
    {"graph"},
    {"state"},
    {"server_secrets"},
    {"errors", "extras", "redaction", "text"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}


def imports_of(path):
    for statement in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(statement, ast.ImportFrom):
            assert not statement.level, f"{path} has a relative import"
            yield from (f"{statement.module}.{alias.name}" for alias in statement.names)
        elif isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)


def test_imports_point_down():
    upward = []
    for path in PACKAGE.rglob("*.py"):
        own = DEPTH[path.relative_to(PACKAGE).parts[0].removesuffix(".py")]
        for name in imports_of(path):
            package, part, *_ = [*name.split("."), ""]
            # A name from the top-level namespace may come from as high as the agents.
            if package == "agentgraph" and DEPTH.get(part, DEPTH["agent"]) < own:
                upward.append(f"{path.relative_to(PACKAGE)} imports {name}")
    assert upward == []


def test_a_run_loads_no_sdk_drawing_library_or_cli_framework():
    program = (
        "import sys; from agentgraph import *; import agentgraph.testing;"
        "Agent(agentgraph.testing.ScriptedModel(['hi']), display='off').run('hi');"
        "print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    heavy = {
        "openai",
        "networkx",
        "torch",
        "transformers",
        "mcp",
        "graphviz",
        "pygraphviz",
        "typer",
        "click",
        "rich",
        "pytest",
    }
    assert "agentgraph.agent" in loaded
    assert not loaded & heavy
