"""Calling a tool's function to its very end, so that whatever it does stays that tool's affair."""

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
from agentgraph.tools.results import Files, reader, render


class _Read(NamedTuple):
    data: Any


async def call_tool(call: Callable[[], Any], ctx: Context[Any], note: str) -> tuple[str, Files]:
    """The text and files of what `call` returns, after any `note` for the model."""
    reading = reader()

    def in_one_thread() -> Any:
        """A cursor can be read only in the thread that made it."""
        with _contained(lambda: False):
            value = call()
            is_later = inspect.isawaitable(value) or isinstance(value, AsyncIterable)
            return value if is_later else _Read(reading.data(value))

    task = asyncio.current_task()
    with _contained(lambda: task is None or task.cancelling() > 0):
        value = await ctx.invoke(call if is_async(call) else in_one_thread)
        if isinstance(value, _Read):
            data = value.data
        elif isinstance(value, AsyncIterable):
            data = await reading.data_from(value)
        else:
            data = reading.data(value)
    text, files = render(data, reading.is_full, ctx.redact)
    return note + text, files


@contextmanager
def _contained(is_cancelled: Callable[[], bool]) -> Iterator[None]:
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
    """A handler of SIGTERM runs on top of whatever the main thread is doing, and means the process."""
    handlers = filter(callable, map(signal.getsignal, signal.valid_signals()))
    codes = {getattr(defining_function(handler), "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
