"""Writes api.md and the architecture page's pictures from the code: python -m docs.reference"""

import ast
import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path

import graphviz
import networkx as nx
import pygraphviz

from agentgraph import Agent
from agentgraph.testing import ScriptedModel

FOLDER = Path(__file__).parent
PACKAGE = FOLDER.parent / "agentgraph"
MODULES = {
    "agentgraph": "[graphs](graphs.md), [agents](agents.md) and [durable runs](durability.md)",
    "agentgraph.agent": "[agents](agents.md) and [composing](composing.md)",
    "agentgraph.tools": "[tools](tools.md), [MCP](mcp.md) and [skills](skills.md)",
    "agentgraph.models": "[models](models.md)",
    "agentgraph.serve": "[serving](serving.md)",
    "agentgraph.testing": "[testing](testing.md)",
    "agentgraph.view": "[pictures](pictures.md) and [tracing](tracing.md)",
}
BETWEEN_LAYERS = {
    "delegation",
    "deps_for",
    "drift_from",
    "longest_result",
    "plan",
    "functions",
    "origin",
    "with_given",
    "take_turn",
    "member",
    "under",
    "every_tool",
    "given",
    "output_of",
    "team",
    "unbound",
    "thread_store",
    "differs_as_input",
    "activity",
    "is_binding",
    "prepare",
    "reserved_tokens",
}
HIDDEN_BASES = {
    ("Agent", "AgentSettings"),
    ("Agent", "AgentVerbs"),
    ("Graph", "Runner"),
    ("Store", "Journals"),
}
ONE_LAYER = dict.fromkeys(["api", "replay"], "api, replay")
MADE_FOR_YOU = {
    "Context",
    "Run",
    "AgentRun",
    "Store",
    "State",
    "AgentState",
    "Model",
    "IdempotencyKey",
    "Picture",
    "Effect",
    "Question",
    "Step",
    "Failure",
    "Stream",
    "AsyncStream",
}
# These values have no docstring of their own to take.
VALUES = {
    "END": "The target that ends a run.",
    "Table": "The type of a graph's table, as `Table[S, D]`.",
    "Deps": "The type of a tool's parameter that gets the run's deps, as `Deps[Shop]`.",
    "RunRef": "The type of what names a run: its id, or the `Run`.",
    "AGENT": "`Agent`'s table.",
    "REACT": "`ReActAgent`'s table.",
}


def summary(value):
    """The first paragraph of a docstring, which every public name must have."""
    text = inspect.getdoc(value)
    assert text and not text.startswith(f"{getattr(value, '__name__', '')}("), (
        f"{value!r} has no docstring"
    )
    return " ".join(text.partition("\n\n")[0].split())


def call_form(name, value):
    """How to call a function or class, without annotations or defaults."""
    if not callable(value) or (
        inspect.isclass(value)
        and (issubclass(value, BaseException) or value.__name__ in MADE_FOR_YOU)
    ):
        return name
    if hasattr(value, "__pydantic_fields__") and dataclasses.is_dataclass(value):
        # Its signature is a placeholder until its first use.
        fields = dataclasses.fields(value)
        return f"{name}({', '.join(f.name + '=' * (f.default is not dataclasses.MISSING) for f in fields)})"
    names = []
    for parameter in inspect.signature(value).parameters.values():
        if parameter.name != "self":
            prefix = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(
                parameter.kind, ""
            )
            names.append(prefix + parameter.name + "=" * (parameter.default is not parameter.empty))
    return f"{name}({', '.join(names)})"


def rows(name, value):
    if name in VALUES:
        yield name, VALUES[name]
        return
    yield call_form(name, value), summary(value)
    classes = [
        c for c in getattr(value, "__mro__", ()) if c is value or (name, c.__name__) in HIDDEN_BASES
    ]
    for member, part in (item for cls in classes for item in vars(cls).items()):
        is_public = not member.startswith("_") and member not in BETWEEN_LAYERS
        if is_public and (inspect.isfunction(part) or isinstance(part, property)):
            yield call_form(f"{name}.{member}", part), summary(getattr(value, member))


def api_page():
    lines = [
        "# API",
        "",
        "Every public name, with the start of its docstring. `help()` has the rest. A parameter with `=` is",
        "optional.",
    ]
    seen = set()
    for module_name, pages in MODULES.items():
        module = import_module(module_name)
        lines += [
            "",
            f"## {module_name}",
            "",
            f"See {pages}.",
            "",
            "| Name | Meaning |",
            "|---|---|",
        ]
        for name in module.__all__:
            if name not in seen:
                lines += (
                    f"| `{form}` | {text.replace('|', '&#124;')} |"
                    for form, text in rows(name, getattr(module, name))
                )
        seen.update(module.__all__)
    return "\n".join(lines) + "\n"


def draw_layers():
    imports = nx.DiGraph()
    for path in sorted(PACKAGE.glob("*/**/*.py")):
        own = path.relative_to(PACKAGE).parts[0]
        for statement in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            match = re.match(r"agentgraph\.(\w+)", getattr(statement, "module", None) or "")
            if match and match[1] != own and (PACKAGE / match[1]).is_dir():
                imports.add_edge(*(ONE_LAYER.get(name, name) for name in (own, match[1])))
    imports.remove_edges_from(list(nx.selfloop_edges(imports)))
    dot = graphviz.Digraph(
        graph_attr={"ranksep": "0.25", "pad": "0.2"},
        node_attr={"shape": "box", "style": "rounded", "fontname": "Helvetica", "height": "0.35"},
        edge_attr={"arrowsize": "0.6"},
    )
    dot.edges(sorted(nx.transitive_reduction(imports).edges))
    pygraphviz.AGraph(string=dot.source).draw(FOLDER / "images" / "layers.svg", prog="dot")


if __name__ == "__main__":
    (FOLDER / "api.md").write_text(api_page(), encoding="utf-8")
    Agent(ScriptedModel()).draw(FOLDER / "images" / "agent-graph.svg")
    draw_layers()
