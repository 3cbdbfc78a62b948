"""What callers may give a graph or an agent, and what they get back."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Annotated, Any, get_origin

from pydantic import BaseModel, ConfigDict, Field, create_model
from pydantic_core import to_jsonable_python

from agentgraph import Agent, Graph, GraphError, Run
from agentgraph.agent.state import IfBusy
from agentgraph.distributed.subjects import Subject, name_of
from agentgraph.graph.nodes import node_options
from agentgraph.serve.attachments import SentDocument, SentImage
from agentgraph.state.inputs import Inputs
from agentgraph.support.functions import Function
from agentgraph.support.functions import name_of as function_name

Name = Annotated[str, Field(min_length=1, max_length=200)]
RunId = Annotated[str, Field(pattern="^[0-9a-f]{16}$")]
_STRICT = ConfigDict(extra="forbid", val_json_bytes="base64", ser_json_bytes="base64")
_LISTS = {
    "output": "fields",
    "stream": "nodes",
    "show_tools": "tools",
    "idempotent_client_tools": "names",
}


@dataclass(frozen=True)
class Served:
    """A graph or an agent, with what callers may give it and what they get to see.

    Args:
        input: A graph's fields with a default that callers may set, as paths such as `"cart.note"`
            or `"cart.*"`. Those without a default are always theirs to set.
        output: A graph's fields that they get back.
        stream: The nodes whose models' text they get as it comes. By default there are none, but an
            agent without a `table` of its own streams its replies.
        show_tools: An agent's tools whose calls and results they see.
        trust_client: Give an agent's model the tools and context that a chat front end sends.
        idempotent_client_tools: Which of those tools Regenerate and Edit may call again unasked.
    """

    subject: Subject
    _: KW_ONLY
    input: Sequence[str] | None = None
    output: Sequence[str] = ()
    stream: Sequence[Function | str] | None = None
    show_tools: Sequence[Function | str] = ()
    trust_client: bool = False
    idempotent_client_tools: Sequence[str] = ()

    def __post_init__(self) -> None:
        if "/" in self.name or "{" in self.name or self.name == "runs":
            raise GraphError(f"{self.name!r} cannot be a part of a URL. Give it another name=.")
        for option, kind in _LISTS.items():
            if isinstance(given := getattr(self, option), str) or callable(given):
                raise GraphError(f"{option}= takes a list of {kind}. Put it in brackets.")
        if self.idempotent_client_tools and not self.trust_client:
            raise GraphError("A front end's tools are left out. Add trust_client=True.")
        if isinstance(self.subject, Agent):
            if self.input is not None or self.output:
                raise GraphError(
                    f"The agent {self.name} takes a query and gives its answer. "
                    "Leave out input= and output=."
                )
            _check_names(self.name, "tool", self.shown_tools, self.tool_names)
        elif self.show_tools or self.trust_client:
            raise GraphError(
                f"The graph {self.name} has no tools. Leave out show_tools= and trust_client=."
            )
        else:
            _check_names(self.name, "field", self.output, self.subject.state_type.model_fields)
        _ = self.streamed_nodes, self.start_type  # so that an unknown name raises here

    @cached_property
    def tool_names(self) -> list[str]:
        """The names of an agent's tools, and of those of the agents that it hands off to."""
        assert isinstance(self.subject, Agent)
        team = self.subject.setup().deps
        return [name for deps in (team, *team.members.values()) for name in deps.tools]

    @cached_property
    def shown_tools(self) -> frozenset[str]:
        """The names of the tools in `show_tools`."""
        return frozenset(
            one if isinstance(one, str) else getattr(one, "name", None) or function_name(one)
            for one in self.show_tools
        )

    @cached_property
    def streamed_nodes(self) -> frozenset[str]:
        """The names of the nodes in `stream`. An agent's node stands for its hand-offs' too."""
        plan, names = self.subject.plan, set()
        for node in self.stream or ():
            name = node if isinstance(node, str) else node_options(node).name
            same = {row for row in plan.nodes if name in (row, row.rpartition(".")[2])}
            names |= same if same and isinstance(self.subject, Agent) else {plan.name_of(node)}
        return frozenset(names)

    @cached_property
    def streams_replies(self) -> bool:
        """Whether an agent's replies stream by default. A node of the user's might check them first."""
        return (
            isinstance(self.subject, Agent)
            and self.stream is None
            and not any(agent.has_own_table for agent in self.subject.team().values())
        )

    @property
    def name(self) -> str:
        """The first part of its URLs."""
        return name_of(self.subject)

    @cached_property
    def start_type(self) -> type[BaseModel]:
        """The body that starts a run."""
        if isinstance(self.subject, Agent):
            own: dict[str, Any] = {
                "input": (Annotated[str, Field(min_length=1)], ...),
                "thread": (Name | None, None),
                "if_busy": (IfBusy | None, None),
                "replace": (Name | None, None),
                "images": (list[SentImage | str], []),
                "documents": (list[SentDocument | str], []),
            }
        else:
            paths = () if self.input is None else self.input
            own = {
                "input": (Inputs(self.subject.state_type, paths, f"{self.name} input").hint, ...)
            }
        return create_model(
            f"{self.name} start", __config__=_STRICT, key=(Name | None, None), **own
        )

    @cached_property
    def output_type(self) -> Any:
        """The type of a finished run's `output`."""
        if isinstance(self.subject, Graph):
            return self._output_model() if self.output else None
        format = self.subject.response_format
        if format == "text":
            return str
        return format if isinstance(format, type) or get_origin(format) else Any

    def _output_model(self) -> type[BaseModel]:
        fields = self.subject.plan.drafts.cls.model_fields
        chosen: dict[str, Any] = {n: (fields[n].annotation, fields[n]) for n in self.output}
        return create_model(f"{self.name} output", __config__=_STRICT, **chosen)

    def output_of(self, run: Run[Any]) -> Any:
        """A finished run's output, as JSON."""
        if isinstance(self.subject, Graph):
            return {name: run.recent.top.state.get(name) for name in self.output} or None
        if run.recent.top.state["answer"] is None:  # it ended at max_iterations
            return None
        return to_jsonable_python(getattr(run, "output", None))


def _check_names(owner: str, kind: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise GraphError(
                f"{owner} has no {kind} {name!r} to serve. "
                f"Give a list of: {', '.join(known) or 'none'}."
            )
