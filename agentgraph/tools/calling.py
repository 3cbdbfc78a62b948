"""Calling a tool's function and reading its whole result, so that any error counts as the tool's."""

import asyncio
import inspect
import signal
import traceback
from collections.abc import AsyncIterable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from agentgraph.engine.context import Context
from agentgraph.errors import InDoubtError
from agentgraph.support.functions import defining_function, is_async
from agentgraph.support.secrets import MASK
from agentgraph.tools.results import ResultReader, ToolResult, render


class _Read(NamedTuple):
    data: Any


async def call_tool(call: Callable[[], Any], ctx: Context[Any], note: str) -> ToolResult:
    """The text and files of what `call` returns, after any `note` for the model."""
    reader = ResultReader()

    def in_one_thread() -> Any:
        """Call and read in one go, since a cursor works only in the thread that made it."""
        with _exits_as_errors(lambda: False):
            value = call()
            is_later = inspect.isawaitable(value) or isinstance(value, AsyncIterable)
            return value if is_later else _Read(reader.data(value))

    task = asyncio.current_task()
    with _exits_as_errors(lambda: task is None or task.cancelling() > 0):
        value = await ctx.invoke(call if is_async(call) else in_one_thread)
        if isinstance(value, _Read):
            data = value.data
        elif isinstance(value, AsyncIterable):
            data = await reader.data_from(value)
        else:
            data = reader.data(value)

    def redact(text: str) -> str:
        safe = ctx.redact(text)
        reader.has_masked |= safe != text
        return safe

    result = render(data, reader.is_full, redact)
    texts = [result.text, *(document.text for document in result.documents)]
    result.is_verbatim = not reader.has_masked and any(MASK in text for text in texts)
    result.text = note + result.text
    return result


@contextmanager
def _exits_as_errors(is_cancelled: Callable[[], bool]) -> Iterator[None]:
    """Turn an exit or a cancellation that is the tool's own into an ordinary error."""
    try:
        yield
    except asyncio.CancelledError:
        if is_cancelled():
            raise
        raise InDoubtError("something that it waited for was cancelled (CancelledError)") from None
    except SystemExit as error:
        if _comes_from_a_signal(error):
            raise
        # A program's main function also exits once it has done its work.
        kind = RuntimeError if error.code else InDoubtError
        raise kind(f"it called sys.exit({error.code!r})") from error


def _comes_from_a_signal(error: BaseException) -> bool:
    """Whether a signal handler raised `error` while the tool ran. Then the process should exit."""
    handlers = filter(callable, map(signal.getsignal, signal.valid_signals()))
    codes = {getattr(defining_function(handler), "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
