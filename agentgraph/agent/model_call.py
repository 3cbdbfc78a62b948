"""Calling a model from a node, and holding its reply to the tool choice and the format."""

import json
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar, overload

from agentgraph.agent.deps import AgentDeps, inherited
from agentgraph.agent.display import Kind, Update
from agentgraph.agent.limits import check_spending
from agentgraph.agent.middleware import RuledReply, ruled_reply, rules_for
from agentgraph.agent.output import TEXT, Output, output_for
from agentgraph.agent.window import TOO_LONG, cut
from agentgraph.engine.context import Context
from agentgraph.errors import AgentGraphWarning, GraphError, ModelError, TokenLimitError
from agentgraph.models import Message, Model, Reply, Request
from agentgraph.models.messages import history_problem
from agentgraph.models.prices import attributed
from agentgraph.support.functions import ManagedEffect
from agentgraph.support.text import shorten

MAX_TRIES = 3
_PARTIAL_SHARE = 64
_NOT_YET = "This call has no result yet."
_BLANK = "The model's reply was blank, and no tries are left. Recover the run, or add a Fallback."
_CUT_OFF = ("length", "content_filter")
_CUT_SHORT = {
    "length": "The model's reply was truncated at its token limit",
    "context_window": "The model's reply was truncated at the end of its context window",
    "content_filter": "The provider's content filter cut the model's reply",
    "refusal": "The model gave a refusal",
}


@dataclass(eq=False, repr=False)
class ModelCall(ManagedEffect):
    """One call of a model, as the effect `key`. With a `kind`, its text is emitted as such updates.

    If the reply `is_answer` and its text was cut off, it raises. If the try `is_last`, so do
    cut-off calls and a blank.
    """

    __name__ = "model"

    ctx: Context[Any]
    key: str
    model: Model
    kind: Kind | None = None
    output: Output = TEXT
    is_answer: bool = False
    is_last: bool = False

    def __post_init__(self) -> None:
        self._agent = self.ctx.deps if isinstance(self.ctx.deps, AgentDeps) else None
        self._above = inherited(self.ctx)
        self._is_held = bool(self._above.rules and rules_for(self.ctx, "after_model"))
        self._pieces: list[str] = []
        self._unparsed = self._parsed = 0
        self._value: Any = None
        self.partial_result = partial("".join, self._pieces)

    async def reply_to(self, request: Request) -> Reply:
        """The model's reply, from the journal or from a call, as any middleware leaves it."""
        if self._above.rules:
            reply = await ruled_reply(self.ctx, self.key, request, self._send)
        else:
            reply = await self._send(request)
        self._end(reply.message.text)
        return reply

    def retract(self, reply: Reply) -> None:
        """Tell listeners that the text of `reply` will not be used."""
        if self.kind and reply.message.text:
            self._emit("retract", "")

    async def _send(self, request: Request) -> Reply:
        return self._checked(await self.ctx.effect(self.key, self, request, read_only=True))

    async def __call__(self, request: Request) -> Reply:
        ceilings = self._above.ceilings
        check_spending(ceilings, self.model)
        may_stream = (self._agent is None or self._agent.streaming) and not self._is_held
        streams = self.kind and may_stream and self.ctx.is_heard
        reply = await self.model.generate(request, on_text=self._pass_on if streams else None)
        reply = attributed(reply, self.model)
        if reply.cost is None and any(ceiling.limits.run_cost for ceiling in ceilings):
            problem = f"{reply.model} gave no usable token counts, so run_cost cannot be kept to."
            raise _with_usage(TokenLimitError(f"{problem} Use max_iterations."), reply)
        return self._checked(reply)

    def _checked(self, reply: Reply) -> Reply:
        """Give `reply` back, or raise if it ends the tries. That way `recover` asks again."""
        is_final = self.is_answer and (self.is_last or not reply.message.tool_calls)
        is_blank = self.is_answer and self.is_last and reply.is_blank
        is_full = reply.finish == "context_window"
        if not (is_blank or is_full or (is_final and reply.finish in _CUT_OFF)):
            return reply
        if self._is_held:  # no rule has passed its text
            reply = replace(reply, message=Message(role="assistant"))
        if is_blank:
            raise _with_usage(ModelError(_BLANK, code="blank_reply"), reply)
        if is_full and self._pieces:  # an agent makes room, and another reply follows
            self._end("")
            self.retract(reply)
        code = TOO_LONG if is_full else reply.finish
        raise _with_usage(ModelError(_cut_short(reply), code=code), reply)

    def _emit(self, kind: Kind, text: str, **more: Any) -> None:
        agent = self._agent.name if self._agent else ""
        self.ctx.emit(Update(kind, text, key=self.key, agent=agent, **more))

    def _pass_on(self, text: str) -> None:
        self._pieces.append(text)
        self._emit(self.kind or "text", text, more=True)
        self._unparsed += len(text)
        # Each look parses all the text, so a long reply gets them ever less often.
        if self.output is not TEXT and self._unparsed > self._parsed // _PARTIAL_SHARE:
            self._parsed, self._unparsed = self._parsed + self._unparsed, 0
            self._pass_on_value("".join(self._pieces))

    def _pass_on_value(self, text: str) -> None:
        if (value := self.output.so_far(text)) is not None and value != self._value:
            self._value = value
            self._emit("partial", "", value=value)

    def _end(self, text: str) -> None:
        """Emit the end of the reply. If it did not stream, that is its whole text."""
        if self.kind and self.ctx.is_heard:
            if self.output is not TEXT and self._pieces:
                self._pass_on_value(text)
            self._emit(self.kind, "" if self._pieces else text)


def _with_usage(error: Exception, reply: Reply) -> Exception:
    """Put a discarded reply's tokens and cost on `error`, so that the run still counts them."""
    vars(error).update(usage=reply.usage, model=reply.model, cost=reply.cost)
    vars(error).update(text=reply.message.text, provider=reply.provider)
    return error


class UsableReply(NamedTuple):
    """A usable message, the number of model calls that it took, and the input tokens of the first."""

    message: Message
    model_calls: int
    input_tokens: int


async def usable_reply(
    ctx: Context[Any],
    key: str,
    model: Model,
    request: Request,
    kind: Kind | None = None,
    *,
    output: Output = TEXT,
    tries: int = MAX_TRIES,
) -> UsableReply:
    """Call the model until a reply obeys the tool choice and `output`, telling it what was wrong."""
    choice = request.tool_choice
    problem, input_tokens = "", 0
    request = request if request.tools else replace(request, tool_choice="auto")
    is_thought = kind == "thought" and choice == "none"
    for number in range(1, tries + 1):
        own_key = key if number == 1 else f"{key}:{number}"
        call = ModelCall(ctx, own_key, model, kind, output, not is_thought, is_last=number == tries)
        reply = await call.reply_to(request)
        input_tokens = input_tokens or reply.usage.input_tokens
        message = _within_choice(reply.message, choice)
        if reply.finish in _CUT_SHORT and not message.tool_calls:
            is_blank = not (is_thought or message.text.strip())
            if is_blank or output is not TEXT or choice not in ("auto", "none"):
                call.retract(reply)
                raise ModelError(_cut_short(reply), code=reply.finish)
            warnings.warn(_cut_short(reply), AgentGraphWarning, stacklevel=1)
        if not (problem := _problem(message, reply, choice, output, kind)):
            return UsableReply(message, number, input_tokens)
        call.retract(reply)
        said = [Message(role="assistant", text=message.text)] if message.text.strip() else []
        correction = Message(role="user", text=f"That reply cannot be used: {problem}")
        request = replace(request, messages=[*request.messages, *said, correction])
    raise ModelError(
        f"The model gave no usable reply in {tries} tries. It was last told: {shorten(problem, 500)}"
    )


def _within_choice(message: Message, tool_choice: str) -> Message:
    """`message` without the calls that the choice forbids, since some servers ignore it."""
    if tool_choice in ("auto", "required"):
        return message
    allowed = tuple(
        c for c in message.tool_calls if tool_choice != "none" and c.name == tool_choice
    )
    # What the provider wants echoed belongs to the reply as it was.
    return (
        message
        if allowed == message.tool_calls
        else replace(message, tool_calls=allowed, echo=None)
    )


def _cut_short(reply: Reply) -> str:
    if reply.finish == "length":
        return f"{_CUT_SHORT['length']}. Raise max_tokens."
    if reply.finish == "context_window":
        return f"{_CUT_SHORT['context_window']}."
    return f"{_CUT_SHORT[reply.finish]}: {shorten(reply.message.text, 200)!r}"


def _problem(
    message: Message, reply: Reply, tool_choice: str, output: Output, kind: Kind | None
) -> str:
    if (
        reply.finish in _CUT_OFF
        and reply.message.tool_calls
        and (message.tool_calls or kind != "thought")
    ):
        return "it was cut off before its end, so none of its calls ran. Send less at a time."
    if isinstance(reply, RuledReply) and reply.hid:
        return f"there is no tool {reply.hid} now."
    if message.tool_calls:
        return ""
    if tool_choice not in ("auto", "none") and not isinstance(reply, RuledReply):
        return (
            f"you must call {'a tool' if tool_choice == 'required' else f'the tool {tool_choice}'}."
        )
    if reply.message.tool_calls and not message.text and kind != "thought":
        return "you cannot call tools now. Reply in text."
    try:
        output.parse(message.text)
    except ValueError as error:
        schema = "" if isinstance(output.format, str) else f" that fits {json.dumps(output.format)}"
        return f"{error}. Reply with only JSON{schema}."
    return "" if message.text.strip() or kind == "thought" else "it was blank. Give your answer."


def system_message(*parts: str) -> list[Message]:
    """One system message of the parts that are not empty, or none."""
    text = "\n\n".join(filter(None, parts))
    return [_system(text)] if text else []


@lru_cache(maxsize=64)
def _system(text: str) -> Message:
    """The same object in every request, so that it is hashed and encoded only once."""
    return Message(role="system", text=text)


T = TypeVar("T")


@overload
async def ask_model(
    ctx: Context[Any],
    key: str,
    model: Model,
    prompt: str | Sequence[Message],
    *,
    system: str = "",
    quiet: bool = False,
) -> str: ...
@overload
async def ask_model(
    ctx: Context[Any],
    key: str,
    model: Model,
    prompt: str | Sequence[Message],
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
    prompt: str | Sequence[Message],
    *,
    system: str = "",
    quiet: bool = False,
    response_format: Any,
) -> Any: ...
async def ask_model(
    ctx: Context[Any],
    key: str,
    model: Model,
    prompt: str | Sequence[Message],
    *,
    system: str = "",
    quiet: bool = False,
    response_format: Any = "text",
) -> Any:
    """The model's reply to a text or a list of messages, as the effect `key`. It counts in the usage.

    `response_format` is as for `Agent`: the reply is parsed, and one that fails goes back to the model.
    Its text streams unless it is `quiet`: as `text`, or from an agent's own node as an `aside`.
    """
    messages = _as_messages(prompt)
    if isinstance(model, str):
        raise GraphError(
            "ask_model takes a model, not its name. "
            "Make one with agentgraph.models.resolve_model(name), and keep it in deps."
        )
    output = output_for(response_format)
    is_in_agent = isinstance(ctx.deps, AgentDeps)
    quiet = quiet or inherited(ctx).quiet
    kind: Kind | None = None if quiet else "aside" if is_in_agent else "text"
    request = Request(
        [*system_message(system), *messages], tool_choice="none", response_format=output.format
    )
    answer = await usable_reply(ctx, key, model, request, kind, output=output)
    return output.parse(answer.message.text)


def _as_messages(prompt: Any) -> list[Message]:
    """A prompt as a history that providers accept. Open calls get a result, and marks are kept to."""
    if isinstance(prompt, str):
        return [Message(role="user", text=prompt)]
    if not (prompt and isinstance(prompt, Sequence) and all(type(m) is Message for m in prompt)):
        raise GraphError(
            f"ask_model's prompt is a string or a list of Message, not this {type(prompt).__name__}. "
            "Write ask_model(ctx, key, model, prompt)."
        )
    messages = []
    for message, following in zip_longest(prompt, prompt[1:]):
        is_marked = message.sent_characters is not None
        messages.append(cut(message, sys.maxsize) if is_marked else message)
        for call in () if following and following.role == "tool" else message.tool_calls:
            messages.append(Message(role="tool", text=_NOT_YET, tool_call_id=call.id))
    if problem := history_problem(messages):
        raise GraphError(f"No provider would accept the messages given to ask_model: {problem}.")
    return messages
