"""An agent's output: what `response_format` asks of the model, and the run that gives the result."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, Generic, Literal, get_origin

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import from_json, to_json
from typing_extensions import TypeVar

from agentgraph.agent.state import AgentState
from agentgraph.api.run import Run
from agentgraph.errors import ConflictError, GraphError, StepLimitError
from agentgraph.support.numbers import exact_json, with_digits
from agentgraph.tools import schemas

_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_OPENING_FENCE = re.compile(r"\A\s*```(?:json)?", re.IGNORECASE)
_WRAPPER = "value"


@dataclass(frozen=True)
class Output:
    """`format` goes into the request. `parse` gives the output, or raises ValueError."""

    format: Literal["text", "json"] | dict[str, Any]
    parse: Callable[[str], Any]
    is_wrapped: bool = False

    def so_far(self, text: str) -> Any:
        """The JSON data that the start of a reply holds, unchecked, or None."""
        try:
            data = from_json(_OPENING_FENCE.sub("", text), allow_partial="trailing-strings")
        except ValueError:
            return None
        return data.get(_WRAPPER) if self.is_wrapped and isinstance(data, dict) else data


TEXT = Output("text", str)


def output_for(given: Any) -> Output:
    """The `Output` for any kind of `response_format`."""
    if given is str or (isinstance(given, str) and given == "text"):
        return TEXT
    if isinstance(given, str):
        if given == "json":
            return Output("json", lambda text: _plain(_json_in(text)))
        given = schemas.parsed(
            given, f'response_format={given[:20]!r} is neither "text" nor "json", and'
        )
    if schemas.is_schema(given):
        schema = schemas.checked_schema(given, "response_format")
        return _structured(schema, lambda data: schemas.fitting(schema, _plain(data)))
    if isinstance(given, type):
        return _for_class(given)
    if isinstance(given, Mapping | list):
        given = schemas.type_like(given)
    elif not get_origin(given):
        raise GraphError(
            f'response_format cannot be {given!r}. Give "text", "json", a type, a schema or an example dict.'
        )
    return _for_type(given)


def _for_type(given: Any) -> Output:
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(schemas.for_pydantic(given))
        schema = schemas.schema_of(adapter)
        return _structured(
            schema, lambda data: _validated(adapter, with_digits(data, schema, float))
        )
    except PydanticUserError as error:
        raise GraphError(
            f"response_format must be JSON data. {str(error).splitlines()[0]}"
        ) from None


# Only classes, since `int | str == str | int`, and those validate differently.
_for_class = lru_cache(maxsize=256)(_for_type)


def _structured(schema: dict[str, Any], check: Callable[[Any], Any]) -> Output:
    if schema.get("type") == "object" or "properties" in schema:
        return Output(schema, lambda text: check(_json_in(text)))

    # Providers take only an object at the top.
    def parse(text: str) -> Any:
        data = _json_in(text)
        return check(
            data[_WRAPPER] if isinstance(data, dict) and list(data) == [_WRAPPER] else data
        )

    inner = {key: value for key, value in schema.items() if key != "$defs"}
    outer = {"type": "object", "properties": {_WRAPPER: inner}, "required": [_WRAPPER]}
    return Output(
        outer | {key: schema[key] for key in schema.keys() & {"$defs"}}, parse, is_wrapped=True
    )


def _json_in(text: str) -> Any:
    fenced = _FENCE.fullmatch(text.strip())
    try:
        from_json(text := fenced.group(1) if fenced else text, allow_inf_nan=False)  # is stricter
        return exact_json(text)
    except ValueError as error:
        raise ValueError(f"it is not valid JSON ({error})") from None


def _plain(data: Any) -> Any:
    return with_digits(data, {}, float)


def _validated(adapter: TypeAdapter[Any], data: Any) -> Any:
    try:
        return adapter.validate_json(to_json(data))
    except ValidationError as error:
        raise ValueError(schemas.complaints(error)) from None


O_co = TypeVar("O_co", covariant=True, default=Any)
S_co = TypeVar("S_co", bound=AgentState, covariant=True, default=AgentState)


class AgentRun(Run[S_co], Generic[O_co, S_co]):
    """A `Run` with the agent's `output`. `str()` of it is the text."""

    def __init__(self, run: Run[S_co], output: Output, answer_only: bool) -> None:
        super().__init__(run.recent, run.store, run.codec, run.is_new)
        self._output = output
        self._answer_only = answer_only or output is not TEXT

    @property
    def text(self) -> str:
        """The model's texts in this run, joined by newlines; for ReAct or a format, the last alone.

        If a node or a final tool has set the answer, it is that.
        """
        # From the JSON, since decoding the state would cost the whole history.
        state = self.recent.top.state
        own = state["messages"][state["first"] :]
        if self._answer_only or not own or self._is_answer_given(state["answer"], own[-1]):
            return state["answer"] or ""
        texts: list[str] = []
        for before, message in pairwise(own):
            if (before["role"], message["role"]) == ("assistant", "user"):
                texts = []  # a node of the user's sent that answer back
            elif message["role"] == "assistant" and message["text"].strip():
                texts.append(message["text"])
        return "\n".join(texts)

    def _is_answer_given(self, answer: str | None, last: dict[str, Any]) -> bool:
        """Whether there is an answer that is not just the `last` message, as `finalize` took it."""
        if answer is None or answer != last["text"]:
            return answer is not None
        for step in self._steps_newest_first():
            if any(change["path"] == ["answer"] for change in step.patch):
                return step.node.rpartition(".")[2] != "finalize"
        return False

    @property
    def truncated(self) -> bool:
        """Whether it ended at `max_iterations`, so that its text is not an answer."""
        return self.status == "done" and self.recent.top.state["answer"] is None

    @property
    def context_tokens(self) -> int:
        """The input tokens of the last request, as the provider counted them."""
        return self.state.window.used

    @property
    def output(self) -> O_co:
        """The text, or what `response_format` makes of it. Only a run that is done has one."""
        if self.status != "done":
            advices = {"paused": "Answer run.questions with resume", "waiting": "Use send or wait"}
            advice = advices.get(self.status, "Recover it")
            error: Exception = ConflictError(
                f"Run {self.id} is {self.status}, so it has no output. {advice}."
            )
        elif self._output is not TEXT and self.recent.top.state["answer"] is None:
            error = StepLimitError(
                f"Run {self.id} reached max_iterations with no answer to parse. Raise the limit."
            )
        else:
            return self._output.parse(self.text)  # type: ignore[no-any-return]
        vars(error)["run"] = self
        raise error

    def __str__(self) -> str:
        return self.text
