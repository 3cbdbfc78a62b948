"""A model that plays a script. It is for tests, and is no language model."""

import inspect
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from pydantic_core import to_jsonable_python

from agentgraph import Usage
from agentgraph.models import Message, Price, Reply, Request, ToolCall
from agentgraph.models.base import OnText
from agentgraph.models.messages import history_problem
from agentgraph.models.prices import attributed, checked_price, report_usage
from agentgraph.support.text import shorten

Played = str | ToolCall | Sequence[str | ToolCall] | Reply | BaseException | type[BaseException]
Line = Played | Callable[[Request], Any]


class ScriptError(AssertionError):
    """What a test gave ran out or was never used, or a provider would reject a request."""


def call(name: str, /, **arguments: Any) -> ToolCall:
    """A tool call for a script."""
    if not isinstance(name, str):
        raise TypeError(
            f'call takes a tool\'s name. Write call("{getattr(name, "__name__", "NAME")}", ...).'
        )
    return raw_call(name, json.dumps(to_jsonable_python(arguments), ensure_ascii=False))


def raw_call(name: str, arguments: str) -> ToolCall:
    """A tool call with exactly this text as its arguments, which need not be JSON."""
    return ToolCall("", name, arguments)


class ScriptedModel:
    """Answers each request with the next line of `script`, and keeps them all in `requests`.

    A line is a text, a `call(...)`, a list of both, a whole `Reply`, an exception to raise, or a
    function from the request to one of those. A function in the place of the script answers every
    request. Each reply uses the tokens of `usage`, which cost `price`.
    """

    name = "scripted"

    def __init__(
        self,
        script: Iterable[Line] | Line = (),
        *,
        usage: Usage | None = None,
        price: Price | None = None,
    ) -> None:
        self.price = checked_price(price)
        self.requests: list[Request] = []
        self._always = script if callable(script) else None
        self._lines: list[Any] = [script]  # a lone line needs no list
        if isinstance(script, Iterable) and not isinstance(script, str):
            self._lines = list(script)
        self._usage = usage or Usage()
        self._calls = 0

    async def generate(self, request: Request, on_text: OnText | None = None) -> Reply:
        """Play the next line."""
        self.requests.append(request)
        number = len(self.requests)
        if problem := _request_problem(request):
            raise ScriptError(f"A provider would reject request {number}: {problem}.")
        if self._always is None and number > len(self._lines):
            last = request.messages[-1]
            raise ScriptError(
                f"The script ran out: it has {len(self._lines)} replies, and this is request {number}. "
                f"Its last message is the {last.role}'s: {shorten(last.text, 200)!r}"
            )
        line = self._always or self._lines[number - 1]
        if callable(line) and not isinstance(line, type):
            line = line(request)
        reply = self.reply_for(await line if inspect.isawaitable(line) else line)
        if on_text and reply.message.text:
            on_text(reply.message.text)
        report_usage(attributed(reply, self))
        return reply

    def reply_for(self, line: Any) -> Reply:
        """The reply that a line stands for."""
        if is_error(line):
            raise line
        if isinstance(line, Reply):
            return line
        parts = line if isinstance(line, list | tuple) else [line]
        if not all(isinstance(part, str | ToolCall) for part in parts):
            raise ScriptError(
                f"A script cannot play {line!r}. Use a text, call(...) or a list of both."
            )
        calls = tuple(self._numbered(part) for part in parts if isinstance(part, ToolCall))
        text = "".join(part for part in parts if isinstance(part, str))
        message = Message(role="assistant", text=text, tool_calls=calls)
        return Reply(message, self._usage, "tool_calls" if calls else "stop")

    def _numbered(self, call: ToolCall) -> ToolCall:
        self._calls += 1
        return call if call.id else replace(call, id=f"call_{self._calls}")


def is_error(value: Any) -> bool:
    """Whether a test gave an exception, or a class of them, to be raised."""
    return issubclass(value if isinstance(value, type) else type(value), BaseException)


def _request_problem(request: Request) -> str | None:
    names = [tool.name for tool in request.tools]
    if not request.messages:
        return "it has no messages"
    if request.tool_choice not in ("auto", "none", *names, *(["required"] if names else [])):
        return f"tool_choice is {request.tool_choice!r}, and the tools are {names}"
    return history_problem(request.messages)
