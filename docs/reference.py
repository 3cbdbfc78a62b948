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

from agentgraph import Agent, Graph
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
# The page has every exported name, but of a class only these members, which are meant for users.
MEMBERS = {
    "Agent": (
        "run call history threads delete_thread reset reserved_tokens model messages workspace "
        "usage context_tokens limits graph stream resume stream_resume recover stream_recover "
        "send wait fork replay load bind draw"
    ),
    "AgentDeps": ("model tools system_prompt"),
    "AgentRun": ("output text truncated context_tokens"),
    "AgentState": (
        "refuse iterations_left messages workspace query answer calls approved results iterations "
        "max_iterations first active front_end_tools front_end_context"
    ),
    "AsyncStream": ("aclose"),
    "CaseReport": (
        "compare estimate grouped summary draw pass_rate always_pass_rate outcomes means cost"
    ),
    "CaseResult": (
        "export case passed outcome run recorded actions recorded_actions notes seconds steps "
        "tokens"
    ),
    "Client": ("submit send answer recover cancel stream wait load obstacle"),
    "Context": (
        "effect ask sleep receive receive_new call gather race emit idempotency_key outcome_of "
        "effects_of with_deps with_prefix redact invoke deps error run_id tags usage known_cost "
        "durable"
    ),
    "Counterexample": ("draw save"),
    "Difference": ("verdict"),
    "Document": ("from_bytes from_file"),
    "Effect": (
        "key name arguments status outcome result error is_irreversible in_doubt seconds usage cost"
    ),
    "Exploration": ("complete trials never_taken"),
    "Failure": ("name message members"),
    "Graph": (
        "run stream resume recover send wait fork replay load bind draw to_networkx stream_resume "
        "stream_recover table shape"
    ),
    "Image": ("from_bytes from_file"),
    "Log": ("append extend insert pop clear sort copy"),
    "MCPServer": ("tools connect close"),
    "MCPServers": ("tools connect close"),
    "Middleware": ("before_model after_model before_tool after_tool"),
    "Model": ("generate"),
    "Picture": ("save mermaid"),
    "Price": ("cost"),
    "Question": ("id key prompt about schema deadline answered answer answered_by"),
    "RecordedStep": ("run"),
    "Route": ("of labels path"),
    "Run": (
        "id key thread tags parent status state error steps path current questions waits wakes_at "
        "in_doubt passed_over usage usage_by_model cost events record state_before draw"
    ),
    "RunInfo": (
        "id graph status standing node steps tokens created updated key thread tags wakes_at"
    ),
    "Schedule": ("ticks"),
    "Step": (
        "index node edge patch error failures effects questions children races seconds usage cost"
    ),
    "Store": (
        "load runs info find follow send cancel threads delete delete_thread erase prune export "
        "import_run close durable"
    ),
    "Stream": ("close"),
    "Worker": ("serve aserve"),
}
# These classes' methods get rows. Every other member is only named, in the row of its class.
IN_FULL = {"Agent", "Client", "Context", "Graph", "Store"}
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
RUN_OPTIONS = [f"{key}=" for key in RunOptions.__annotations__ if key != "front_end"]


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


def with_twins(owner, name, form):
    """`form`, and the name of any async twin that `owner` has of `name`."""
    twins = (
        other
        for other in dir(owner)
        if inspect.getdoc(getattr(owner, other, None)) == f"The async twin of `{name}`."
    )
    return [form, *twins]


def quoted(names):
    return ", ".join(f"`{name}`" for name in names)


def has_row(owner, member):
    """Whether a member gets a row. An agent's verbs are a graph's, but for the options of `run`."""
    if owner is Agent and member != "run" and hasattr(Graph, member):
        return False
    return owner.__name__ in IN_FULL and inspect.isfunction(getattr(owner, member, None))


def rows(module, name):
    """Each row's names and text. An async twin shares the row of its verb."""
    if name in VALUES:
        yield [name], VALUES[name]
        return
    value = getattr(module, name)
    text = summary(value)
    if text.startswith("The async twin of") and not inspect.isclass(value):
        return
    members = MEMBERS.get(name, "").split()
    for member in members:
        assert hasattr(value, member) or member in inspect.get_annotations(value), (
            f"{name} has no {member}"
        )
    methods = [member for member in members if has_row(value, member)]
    named = [member for member in members if member not in methods]
    if named:
        text += f" Also: {quoted(twin for one in named for twin in with_twins(value, one, one))}."
    form = call_form(name, value)
    yield [form] if inspect.isclass(value) else with_twins(module, name, form), text
    for member in methods:
        form = call_form(f"{name}.{member}", method := getattr(value, member))
        if (name, member) == ("Agent", "run"):
            form = form.replace("**options", ", ".join(RUN_OPTIONS))
        yield with_twins(value, member, form), summary(method)


def api_page():
    lines = [
        "# API",
        "",
        "Every name that is meant for your code, with the start of its docstring. `help()` has the rest,",
        "and explains the members that are only named. A parameter with `=` is optional. An async twin,",
        "such as `arun`, is listed beside its sync form. An `Agent` has the verbs of a `Graph` too.",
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
                    f"| {quoted(forms)} | {text.replace('|', '&#124;')} |"
                    for forms, text in rows(module, name)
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
