"""Middleware: rules around every model call and tool call of an agent and of those that work for it."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, NamedTuple, get_args, get_origin

from typing_extensions import TypeVar

from agentgraph.agent.deps import AgentDeps, Rule, inherited, passing_down
from agentgraph.engine.context import Context
from agentgraph.errors import GraphError, RefusedError
from agentgraph.journal.steps import Effect
from agentgraph.models import Message, Reply, Request
from agentgraph.support.agent_keys import HookKey, hook_key_in
from agentgraph.support.functions import ManagedEffect
from agentgraph.support.read_only import only_reading
from agentgraph.tools.tool import Tool, Tools

D = TypeVar("D", default=Any)
Method = Literal["before_model", "after_model", "before_tool", "after_tool"]
_RETURNS: dict[Method, str] = {
    "before_model": 'the Request to send, or a Message(role="assistant") to stand for the reply',
    "after_model": 'the Message(role="assistant") to keep',
    "before_tool": 'None or "ask", or raise RefusedError. It cannot approve',
    "after_tool": "the Message that the model gets",
}
FAILED_IN = "middleware"  # an attribute of the error, which the journal keeps


@dataclass(frozen=True)
class ToolUse:
    """A model's call of a `tool`, with the validated `arguments` and the `messages` so far.

    The last message has this call. If the history `is_cut`, a long thread has dropped its start.
    """

    tool: Tool[..., Any]
    arguments: dict[str, Any]
    messages: Sequence[Message] = ()
    is_cut: bool = False


class Middleware(Generic[D]):
    """A rule for an agent, its hand-offs and its sub-agents. Override any of the four methods.

    They run inside nodes, with `ctx.deps` of type `D`. Their own calls skip all middleware.
    `tools` are added to those of the agent.
    """

    tools: Tools = ()

    async def before_model(self, request: Request, ctx: Context[D]) -> Request | Message:
        """The request to send, or a message to stand for the reply. The history stays as it is."""
        return request

    async def after_model(self, message: Message, ctx: Context[D]) -> Message:
        """The message to keep. No text is shown or served until it has passed."""
        return message

    async def before_tool(self, use: ToolUse, ctx: Context[D]) -> Literal["ask"] | None:
        """Return "ask" to need a person, or raise `RefusedError` to stop the call and say why."""
        return None

    async def after_tool(self, use: ToolUse, result: Message, ctx: Context[D]) -> Message:
        """The message that the model gets for a call that ran, or raised."""
        return result


def checked_middleware(given: Middleware | Iterable[Middleware]) -> list[Middleware]:
    """`given` as a list. Raises for a mistake that would leave a rule unapplied."""
    every = list(given) if isinstance(given, Iterable) else [given]
    for one in every:
        if not isinstance(one, Middleware):
            raise GraphError(
                "middleware= takes instances of subclasses of Middleware, as in "
                f"middleware=[Policy()], not {one!r}."
            )
        for name in dir(one):
            is_method = name.startswith(("before_", "after_")) and callable(getattr(one, name))
            if is_method and name not in _RETURNS:
                raise GraphError(
                    f"{type(one).__name__}.{name} would never be called. Rename it to one of "
                    f"{', '.join(_RETURNS)}, or begin its name with _."
                )
    return every


def wanted_deps(middleware: Middleware) -> Any:
    """The `D` that its class gives `Middleware`, or None if any deps will do."""
    for cls in type(middleware).__mro__:
        for base in vars(cls).get("__orig_bases__", ()):
            if get_origin(base) is Middleware and isinstance(wanted := get_args(base)[0], type):
                return None if wanted is Any else wanted
    return None


def rules_for(ctx: Context[Any], method: Method) -> list[Rule]:
    """The middleware with that method that holds where `ctx` is, in the order to call them."""
    plain = getattr(Middleware, method)
    rules = [
        rule
        for rule in inherited(ctx).rules
        if getattr(getattr(rule.middleware, method), "__func__", None) is not plain
    ]
    return rules if method.startswith("before") else rules[::-1]


def is_from_middleware(error: Exception) -> bool:
    """Whether a method of middleware raised this. Then it fails the run, at any depth."""
    return FAILED_IN in vars(error)


def is_made_by_middleware(effect: Effect) -> bool:
    """Whether a method of middleware made this effect, which may hold what the method hid."""
    return hook_key_in(effect.key) is not None


class _Note(ManagedEffect):
    """Puts what a rule did into the journal, for the viewer to show and a replay to compare."""

    stays_inside = True

    def __init__(self, rule: Rule) -> None:
        self.__name__ = rule.name

    async def __call__(self, did: str) -> None:
        return None


class _Hook(NamedTuple):
    """One method of one rule, for the model call or tool call with the key `subject`."""

    ctx: Context[Any]
    rule: Rule
    method: Method
    subject: str

    @property
    def key(self) -> str:
        return str(HookKey(self.rule.name, self.method, self.subject))

    async def call(self, *args: Any, is_valid: Callable[[Any], bool]) -> Any:
        """Call the method, with keys of its own. Its models skip middleware, and do not stream."""
        rule, name = self.rule, f"{self.rule.name}.{self.method}"
        ctx = self.ctx.with_prefix(self.key).with_deps(rule.deps)
        unruled = inherited(self.ctx)._replace(rules=(), quiet=True)
        try:
            with passing_down(unruled), only_reading(rule.reader):
                value = await ctx.invoke(getattr(rule.middleware, self.method), *args, ctx)
            if not is_valid(value):
                said = (
                    repr(value) if isinstance(value, bool | None) else f"a {type(value).__name__}"
                )
                raise GraphError(f"{name} returned {said}. Return {_RETURNS[self.method]}.")
        except Exception as error:
            if self.method == "before_tool" and isinstance(error, RefusedError):
                return error
            vars(error).setdefault(FAILED_IN, name)
            raise
        return value

    def note(self, did: str) -> Awaitable[None]:
        return self.ctx.effect(self.key, _Note(self.rule), did, read_only=True)


@dataclass(frozen=True)
class RuledReply(Reply):
    """A reply in which middleware chose to call no tool, or with a call of a tool that it `hid`."""

    hid: str = ""


def _is_reply(value: Any) -> bool:
    return isinstance(value, Message) and value.role == "assistant"


async def ruled_reply(
    ctx: Context[Any], key: str, request: Request, send: Callable[[Request], Awaitable[Reply]]
) -> Reply:
    """The reply to `request`, from `send` or from a rule, as all the rules leave it."""
    offered = {tool.name for tool in request.tools}
    reply: Reply | None = None
    for rule in rules_for(ctx, "before_model"):
        hook = _Hook(ctx, rule, "before_model", key)
        own = replace(request, messages=list(request.messages), tools=list(request.tools))
        given = await hook.call(own, is_valid=lambda v: isinstance(v, Request) or _is_reply(v))
        if isinstance(given, Message):
            await hook.note("replied in the model's place")
            reply = RuledReply(given)
            break
        if _parts(given) != _parts(request):
            await hook.note("changed the request")
            request = given
    reply = reply or await send(request)
    for rule in rules_for(ctx, "after_model"):
        hook = _Hook(ctx, rule, "after_model", key)
        if (kept := await hook.call(reply.message, is_valid=_is_reply)) != reply.message:
            await hook.note("changed the reply")
            if reply.message.tool_calls and not kept.tool_calls:
                reply = RuledReply(**vars(reply))
            # What the provider wants echoed holds the reply as it was.
            reply = replace(reply, message=replace(kept, echo=None))
    hidden = offered - {tool.name for tool in request.tools}
    if called := [call.name for call in reply.message.tool_calls if call.name in hidden]:
        return replace(RuledReply(**vars(reply)), hid=called[0])
    return reply


def _parts(request: Request) -> tuple[Any, ...]:
    return [*request.messages], [*request.tools], request.tool_choice, request.response_format


class Ruling(NamedTuple):
    """What the rules say of a tool call: whether it needs a person, or the reason to stop it."""

    asks: bool = False
    refusal: str = ""


async def ruling_on(ctx: Context[AgentDeps], key: str, use: ToolUse) -> Ruling:
    """Put a call to each `before_tool`, until one refuses it."""
    ruling = Ruling()
    for rule in rules_for(ctx, "before_tool"):
        hook = _Hook(ctx, rule, "before_tool", key)
        said = await hook.call(_own_copy(use), is_valid=lambda v: v is None or v == "ask")
        if isinstance(said, RefusedError):
            reason = ctx.redact(str(said))
            await hook.note(f"refused {use.tool.name}: {reason}")
            return Ruling(refusal=f"This call was refused. {reason}".strip())
        if said:
            await hook.note(f"asked for approval of {use.tool.name}")
            ruling = Ruling(asks=True)
    return ruling


async def ruled_result(ctx: Context[AgentDeps], key: str, use: ToolUse, result: Message) -> Message:
    """A call's result, as each `after_tool` leaves it."""
    for rule in rules_for(ctx, "after_tool"):
        hook = _Hook(ctx, rule, "after_tool", key)
        given = await hook.call(_own_copy(use), result, is_valid=lambda v: isinstance(v, Message))
        given = replace(given, role="tool", tool_call_id=result.tool_call_id, tool_calls=())
        if use.tool.final and result.is_error:  # or an error's text could become the answer
            given = replace(given, is_error=True)
        if given != result:
            await hook.note(f"changed the result of {use.tool.name}")
            result = replace(given, text=ctx.redact(given.text), is_verbatim=False)
    return result


def _own_copy(use: ToolUse) -> ToolUse:
    """A copy, so that no rule can change what the next one checks, or what runs."""
    return replace(use, arguments=deepcopy(use.arguments))
