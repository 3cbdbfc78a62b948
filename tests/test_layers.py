import ast
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import networkx as nx

import agentgraph

PACKAGE = Path(__file__).parents[1] / "agentgraph"
LAYERS = [
    {"__init__", "__main__"},
    {"cli", "graphs"},
    {"serve", "ui", "testing", "pytest_plugin"},
    {"targets"},
    {"distributed"},
    {"agent"},
    {"tools"},
    {"models"},
    {"api", "replay"},
    {"view"},
    {"engine"},
    {"stores"},
    {"journal"},
    {"graph"},
    {"state"},
    {"support"},
    {"errors"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}


@cache
def imports_of(path, with_types):
    return list(_imports_in(path, with_types))


def _imports_in(path, with_types):
    tree = ast.parse(path.read_text(encoding="utf-8"))
    for block in () if with_types else tree.body:
        if isinstance(block, ast.If) and ast.unparse(block.test) == "TYPE_CHECKING":
            block.body = []
    for statement in ast.walk(tree):
        if isinstance(statement, ast.ImportFrom):
            assert not statement.level, f"{path} has a relative import"
            yield from (f"{statement.module}.{alias.name}" for alias in statement.names)
        elif isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)


def test_imports_point_down():
    upward = []
    for path in PACKAGE.rglob("*.py"):
        own = DEPTH[path.relative_to(PACKAGE).parts[0].removesuffix(".py")]
        for name in imports_of(path, True):
            package, part, *_ = [*name.split("."), ""]
            # A name from the top-level namespace may come from as high as the agents.
            if package == "agentgraph" and DEPTH.get(part, DEPTH["agent"]) < own:
                upward.append(f"{path.relative_to(PACKAGE)} imports {name}")
    assert upward == []


def module_imports(with_types=True):
    modules = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in PACKAGE.rglob("*.py")
    }
    return nx.DiGraph(
        (module, name if name in modules else name.rpartition(".")[0])
        for module, path in modules.items()
        for name in imports_of(path, with_types)
        if name.startswith("agentgraph.")
    )


def test_no_files_import_each_other_in_a_circle():
    def circles(imports):
        return [c for c in nx.strongly_connected_components(imports) if len(c) > 1]

    assert circles(module_imports(with_types=False)) == []
    # A store gives runs, and a run's annotation names its store.
    assert circles(module_imports()) == [{"agentgraph.api.run", "agentgraph.api.store"}]


def test_each_file_of_the_hours_read_needs_only_those_before_it():
    page = (PACKAGE.parent / "docs" / "architecture.md").read_text(encoding="utf-8")
    listed = re.findall(r"^\d+\. `(\w+)/(\w+)\.py`", page, re.MULTILINE)
    imports, names = module_imports(), [f"agentgraph.{layer}.{file}" for layer, file in listed]
    assert names
    for place, name in enumerate(names):
        assert not nx.descendants(imports, name) & set(names[place:]), name


def test_the_top_has_no_loose_modules():
    assert {path.stem for path in PACKAGE.glob("*.py")} == {"__init__", "__main__", "errors"}


def test_agents_use_only_the_public_names_of_the_core_and_its_jobs():
    beside = (
        *("agent.", "tools.", "models.", "support.", "api.", "replay."),
        *("journal.events.", "journal.usage.", "view.Picture"),
    )
    declared = {*agentgraph.__all__, "Executor", "ManagedProgress", "Summary"}
    private = [
        name
        for path in (PACKAGE / "agent").rglob("*.py")
        for name in imports_of(path, True)
        if name.startswith("agentgraph.")
        and not name.removeprefix("agentgraph.").startswith(beside)
        and name.rpartition(".")[2] not in declared
    ]
    assert private == []


def test_the_core_has_no_word_of_agents_insides():
    insides = re.compile(
        r"agentgraph\.agent|\bAgent(State|Deps|Run)?\b|is_agent|take_turn|replaced_calls"
        r"|max_iterations|tool_calls|system_prompt|[\"']messages[\"']"
    )
    found = [
        f"{path.relative_to(PACKAGE)}: {match[0]}"
        for layer in ("journal", "engine", "stores", "api")
        for path in (PACKAGE / layer).rglob("*.py")
        for match in insides.finditer(path.read_text(encoding="utf-8"))
    ]
    assert found == []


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


def test_the_command_line_starts_without_agents_models_or_servers():
    program = "import sys, agentgraph.cli; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert not loaded & {
        f"agentgraph.{name}" for name in ("agent", "models", "distributed", "serve")
    }
