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
from agentgraph.agent.options import RunOptions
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
    "Store.backend",
    "Action.as_json",
    "CaseReport.averages",
    "CaseReport.caveats",
    "CaseReport.headline",
    "CaseReport.is_backtest",
    "deps_for",
    "drift_from",
    "longest_result",
    "plan",
    "functions",
    "origin",
    "with_given",
    "as_stored",
    "job",
    "setup",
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
    "wants_example",
    "tokens_added_for_tools",
    "Context.is_heard",
    "Failure.leaves_doubt",
    "Question.is_overdue",
    "Question.is_for_a_person",
    "AgentState.is_answered",
    "AutoModel.members",
    "Document.file_name",
    "Document.pages",
    "Document.quoted",
    "Failure.rebuild",
    "Fallback.host",
    "Fallback.name",
    "ScriptedModel.reply_for",
    "Served.name",
    "Failure.of",
    "NodeResult.of",
}
ONE_LAYER = dict.fromkeys(["api", "replay"], "api, replay")
MADE_FOR_YOU = {
    "Context",
    "Run",
    "AgentRun",
    "Store",
    "State",
    "Action",
    "Difference",
    "CaseReport",
    "CaseResult",
    "CrashReport",
    "Exploration",
    "AgentState",
    "AgentDeps",
    "RunInfo",
    "Recorder",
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
# The fields that users' nodes read or set. The others are the framework's own records.
FIELDS = {
    "AgentState": {
        "messages": "The conversation, without the system prompt.",
        "workspace": "The data that the tools share.",
        "answer": "The final text, or None if there is none yet or the run ended at its limit.",
        "iterations": "How many times this run has thought.",
        "max_iterations": "The limit on `iterations`.",
        "first": "The index of this run's query in `messages`.",
        "approved": "The arguments that were approved in this round, by call id.",
        "results": "This round's results, by call id. A call that has one does not run.",
        "active": "The agent that has the conversation, where there are hand-offs.",
    },
    "AgentDeps": {
        "model": "The agent's model.",
        "tools": "Its tools, by name.",
        "system_prompt": "Its system prompt for this run.",
    },
}
# Members that need no row of their own, with the text of the row that they share.
SHARED_ROWS = {
    "Agent": (
        "resume stream_resume recover stream_recover send wait fork replay load bind draw",
        "As on a `Graph`, with the agent's own store, model and tools.",
    ),
    "CaseResult": ("case passed seconds steps tokens", "Attributes."),
    "Exploration": ("trials never_taken", "Attributes."),
    "Context": ("deps run_id tags usage", "Those of the run."),
    "Effect": ("key name arguments status result error seconds usage cost", "Attributes."),
    "Failure": ("name message members", "Attributes."),
    "Graph": ("stream_resume stream_recover", "`resume` and `recover` as streams."),
    "MCPServers": ("tools connect close", "As on an `MCPServer`."),
    "Question": ("id key prompt about schema deadline answered answer answered_by", "Attributes."),
    "Run": ("id key thread tags questions error events", "Attributes."),
    "RunInfo": (
        "id graph status node steps tokens created updated key thread tags wakes_at",
        "Attributes.",
    ),
    "Step": (
        "index node edge patch error effects questions children seconds usage cost",
        "Attributes.",
    ),
}
OPTIONS = {"Agent.run": RunOptions}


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


def members_of(name, value):
    bases = value.__mro__ if inspect.isclass(value) else ()
    own = [base for base in reversed(bases) if base is value or base.__name__.startswith("_")]
    for member, part in {name: part for base in own for name, part in vars(base).items()}.items():
        is_public = not member.startswith("_") and not BETWEEN_LAYERS & {member, f"{name}.{member}"}
        is_inherited = member == "generate" and name != "Model"
        is_code = inspect.isfunction(part) or isinstance(part, property | classmethod)
        if is_public and is_code and not is_inherited:
            yield member, getattr(value, member)


def rows(name, value):
    """Each row's names and text. An async twin shares the row of its verb."""
    if name in VALUES:
        yield [name], VALUES[name]
        return
    yield [call_form(name, value)], summary(value)
    shared, shared_text = SHARED_ROWS.get(name, ("", ""))
    table = {field: ([f"{name}.{field}"], text) for field, text in FIELDS.get(name, {}).items()}
    for member in [*table, *shared.split()]:
        assert hasattr(value, member) or member in inspect.get_annotations(value), (
            f"{name} has no {member}"
        )
    for member, part in members_of(name, value):
        form = call_form(f"{name}.{member}", part)
        if options := OPTIONS.get(f"{name}.{member}"):
            keys = (f"{key}=" for key in options.__annotations__)
            form = form.replace("**options", ", ".join(keys))
        if twin := re.fullmatch(r"The async twin of `(\w+)`\.", summary(part)):
            table[twin[1]][0].append(member)
        else:
            table[member] = [form], summary(part)
    together = []
    for member in shared.split():
        twins = table.pop(member)[0][1:] if member in table else []
        together += [member if together else f"{name}.{member}", *twins]
    yield from table.values()
    if together:
        yield together, shared_text


def api_page():
    lines = [
        "# API",
        "",
        "Every public name, with the start of its docstring. `help()` has the rest. A parameter with `=` is",
        "optional. A method's async twin, such as `arun`, is listed beside it.",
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
                    f"| `{'`, `'.join(forms)}` | {text.replace('|', '&#124;')} |"
                    for forms, text in rows(name, getattr(module, name))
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
