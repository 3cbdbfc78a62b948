"""Undoing a change to a context variable, even from a coroutine that was abandoned."""

from contextvars import ContextVar, Token
from typing import TypeVar

T = TypeVar("T")


def restore(variable: ContextVar[T], token: Token[T]) -> None:
    """Undo a `variable.set`."""
    try:  # noqa: SIM105  (`suppress` would cost more than the rest, on every effect)
        variable.reset(token)
    except ValueError:  # an abandoned coroutine, which the garbage collector closes from elsewhere
        pass
