"""One model call from a node of any graph."""

from dataclasses import replace
from typing import Any, TypeVar, overload

from agentgraph.agent.consulting import consult, system_message
from agentgraph.agent.display import Kind
from agentgraph.agent.inheriting import inherited
from agentgraph.agent.output import output_for
from agentgraph.agent.state import AgentDeps
from agentgraph.engine.context import Context
from agentgraph.errors import GraphError
from agentgraph.models import Message, Model, Request

T = TypeVar("T")


@overload
async def ask_model(
    ctx: Context[Any], key: str, model: Model, prompt: str, *, system: str = "", quiet: bool = False
) -> str: ...
@overload
async def ask_model(
    ctx: Context[Any],
    key: str,
    model: Model,
    prompt: str,
    *,
    system: str = "",
    quiet: bool = False,
    response_format: type[T],
) -> T: ...
@overload
async def ask_model(
    ctx: Context[Any],
    key: str,
    model: Model,
    prompt: str,
    *,
    system: str = "",
    quiet: bool = False,
    response_format: Any,
) -> Any: ...
async def ask_model(
    ctx: Context[Any],
    key: str,
    model: Model,
    prompt: str,
    *,
    system: str = "",
    quiet: bool = False,
    response_format: Any = "text",
) -> Any:
    """The model's reply to `prompt`, journaled as the effect `key` and counted in the run's usage.

    `response_format` is as for `Agent`: the reply is parsed, and one that fails goes back to the model.
    Its text streams unless it is `quiet`: as `text`, or from an agent's own node as an `aside`.
    """
    if not isinstance(prompt, str):
        raise GraphError(
            f"ask_model's prompt is a string, not a {type(prompt).__name__}. "
            "Write ask_model(ctx, key, model, prompt)."
        )
    if isinstance(model, str):
        raise GraphError(
            "ask_model takes a model, not its name. "
            "Make one with agentgraph.models.resolve_model(name), and keep it in deps."
        )
    output = output_for(response_format)
    is_in_agent = isinstance(ctx.deps, AgentDeps)
    deps = ctx.deps if is_in_agent else AgentDeps(model, streaming=True)
    deps = replace(deps, model=model, limits=inherited(ctx).limits)
    kind: Kind | None = None if quiet else "aside" if is_in_agent else "text"
    request = Request(
        [*system_message(system), Message(role="user", text=prompt)],
        tool_choice="none",
        response_format=output.format,
    )
    answer = await consult(ctx, key, deps, request, kind, output=output)
    return output.parse(answer.message.text)
