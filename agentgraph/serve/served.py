"""What callers may give a graph or an agent, and what they get back."""

import logging
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Annotated, Any, get_origin

from pydantic import BaseModel, ConfigDict, Field, create_model
from pydantic_core import to_jsonable_python

from agentgraph import Agent, Graph, GraphError, Run
from agentgraph.agent.state import IfBusy
from agentgraph.distributed.subjects import Subject, name_of
from agentgraph.state.validators import can_take_apart, field_hint
from agentgraph.support.functions import Function

Name = Annotated[str, Field(min_length=1, max_length=200)]
_STRICT = ConfigDict(extra="forbid", val_json_bytes="base64", ser_json_bytes="base64")


@dataclass(frozen=True)
class Served:
    """A graph, with the fields that a caller may set as `input` and gets as `output`.

    `stream` has the nodes whose models' text the caller gets. By default the input is the fields
    without a default, or all if each has one, and the caller gets no field and no text.
    """

    subject: Subject
    _: KW_ONLY
    input: Sequence[str] | None = None
    output: Sequence[str] = ()
    stream: Sequence[Function | str] = ()

    def __post_init__(self) -> None:
        if "/" in self.name or self.name == "runs":
            raise GraphError(f"{self.name!r} cannot be a part of a URL. Give it another name=.")
        fields = self.subject.state_type.model_fields if isinstance(self.subject, Graph) else {}
        for name in [*(self.input or ()), *self.output]:
            if name not in fields:
                raise GraphError(
                    f"{self.name} has no field {name!r} to serve. "
                    f"Give a list of: {', '.join(fields) or 'none'}."
                )
        if self.input is not None and (
            lacking := [n for n, f in fields.items() if f.is_required() and n not in self.input]
        ):
            raise GraphError(
                f"{self.name} cannot start without {lacking[0]!r}. Add it to input=, or give it a default."
            )
        if isinstance(self.stream, str) or callable(self.stream):
            raise GraphError("stream= takes a list of nodes. Put it in brackets.")
        if self.stream and isinstance(self.subject, Agent):
            raise GraphError(f"The agent {self.name} streams its own replies. Leave out stream=.")
        for node in self.stream:
            self.subject.plan.name_of(node)  # so that an unknown one raises here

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
            }
        else:
            own = {"input": (self._part("input", self._input_names()), ...)}
        return create_model(
            f"{self.name} start", __config__=_STRICT, key=(Name | None, None), **own
        )

    def _input_names(self) -> Sequence[str]:
        if self.input is not None:
            return self.input
        fields = self.subject.plan.drafts.cls.model_fields
        required = [name for name, field in fields.items() if field.is_required()]
        if len(fields) > 1 and not required:
            logging.getLogger("agentgraph").warning(
                "Callers of %s may set all of %s, since each has a default. "
                "Name those that they should with Served(graph, input=[...]).",
                self.name,
                ", ".join(fields),
            )
        return required or list(fields)

    @cached_property
    def output_type(self) -> Any:
        """The type of a finished run's `output`."""
        if isinstance(self.subject, Graph):
            return self._part("output", self.output) if self.output else None
        format = self.subject.response_format
        return (
            str
            if format == "text"
            else format
            if isinstance(format, type) or get_origin(format)
            else Any
        )

    def _part(self, role: str, names: Sequence[str]) -> type[BaseModel]:
        cls = self.subject.plan.drafts.cls
        fields = cls.model_fields
        # With the field's own validators, which may take input that its type would not.
        hints = {
            n: field_hint(cls, n) if can_take_apart(cls) else fields[n].annotation for n in names
        }
        chosen: dict[str, Any] = {name: (hints[name], fields[name]) for name in names}
        return create_model(f"{self.name} {role}", __config__=_STRICT, **chosen)

    def given(self, input: Any) -> Any:
        """The query or the state for a valid `input`."""
        if isinstance(self.subject, Agent):
            return input
        chosen = {name: getattr(input, name) for name in input.model_fields_set}
        return self.subject.state_type.model_validate(chosen, by_alias=False, by_name=True)

    def output_of(self, run: Run[Any]) -> Any:
        """A finished run's output, as JSON."""
        if isinstance(self.subject, Graph):
            return {name: run.record.top.state.get(name) for name in self.output} or None
        # One that ended at max_iterations has no answer.
        return (
            None
            if run.record.top.state["answer"] is None
            else to_jsonable_python(getattr(run, "output", None))
        )
