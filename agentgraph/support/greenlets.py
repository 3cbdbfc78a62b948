"""Event loops under gevent, where many "threads" are greenlets on one real thread.

asyncio allows a real thread one running loop. So a greenlet takes its loop away with it whenever
it gives way to the others, and brings it back when its turn comes again.
"""

import asyncio
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import IO, Any
from weakref import WeakKeyDictionary, WeakSet

_Running = tuple[asyncio.AbstractEventLoop | None, Any]
_swapped: WeakKeyDictionary[Any, _Running] = WeakKeyDictionary()  # by greenlet
_hubs: WeakSet[Any] = WeakSet()


def is_patched() -> bool:
    """Whether gevent has made threads into greenlets."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("threading"))


@contextmanager
def apart() -> Iterator[None]:
    """Within this, the greenlet has no running loop but its own, which no other greenlet sees."""
    greenlet, hub = import_module("greenlet"), import_module("gevent").get_hub()
    if hub not in _hubs:
        _hubs.add(hub)
        greenlet.settrace(partial(_on_switch, hub, greenlet.gettrace()))
    current = greenlet.getcurrent()
    _swapped[current] = _swap((None, (None, None)))
    try:
        yield
    finally:
        _swap(_swapped.pop(current))


def _on_switch(hub: Any, earlier: Any, event: str, greenlets: tuple[Any, Any]) -> None:
    origin, target = greenlets
    # Other switches are a library's own, as in SQLAlchemy, and stay within the same loop.
    if (origin is hub and (moved := target) in _swapped) or (
        target is hub and (moved := origin) in _swapped
    ):
        _swapped[moved] = _swap(_swapped[moved])
    if earlier:
        earlier(event, greenlets)


def _swap(running: _Running) -> _Running:
    before = asyncio._get_running_loop(), sys.get_asyncgen_hooks()
    asyncio._set_running_loop(running[0])
    sys.set_asyncgen_hooks(*running[1])
    return before


def open_pipe(descriptor: int) -> IO[str]:
    """The reading end of a pipe, on which a thread can wait without stopping the others."""
    opener = import_module("gevent.fileobject").FileObject if is_patched() else os.fdopen
    return opener(descriptor, "r", encoding="utf-8", errors="replace")
