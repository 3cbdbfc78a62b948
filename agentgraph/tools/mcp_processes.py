"""Ending what a server has started. The SDK does that only for one which it has to kill."""

import asyncio
import os
import signal
import sys
from contextlib import suppress
from typing import Any

import anyio

from agentgraph.executors.sync import Loop

_GRACE_SECONDS = 1


class ServerLoop(Loop):
    """A connection's loop. It notes the server's process, which the SDK keeps to itself."""

    process_id: int | None = None

    async def subprocess_exec(self, *args: Any, **kwargs: Any) -> Any:
        transport, protocol = await super().subprocess_exec(*args, **kwargs)
        self.process_id = transport.get_pid()
        return transport, protocol


async def end_leftovers() -> None:
    """End the process group of this loop's server, which has itself ended."""
    loop = asyncio.get_running_loop()
    if sys.platform == "win32" or not isinstance(loop, ServerLoop) or not loop.process_id:
        return  # on Windows, the SDK's job object has done it
    group, loop.process_id = loop.process_id, None
    with suppress(OSError):
        os.getpgid(group)
        return  # another process has been given that id since
    with suppress(OSError):  # as soon as the group is empty
        os.killpg(group, signal.SIGTERM)
        with anyio.CancelScope(deadline=anyio.current_time() + _GRACE_SECONDS, shield=True):
            while True:
                os.killpg(group, 0)
                await anyio.sleep(0.02)
        os.killpg(group, signal.SIGKILL)
