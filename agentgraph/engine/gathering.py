"""Running branches of a node side by side, without losing the work of any."""

import asyncio
from collections.abc import Awaitable, Coroutine, Sequence
from typing import Any

from agentgraph.engine.attempt import Attempt
from agentgraph.engine.signals import Pause, Signal


async def gather(
    attempt: Attempt, branches: Sequence[Awaitable[Any]], limit: int | None
) -> list[Any]:
    """The results in order.

    A branch that pauses stops no other. After one fails, those under way finish and no more begin.
    """
    results: list[Any] = [None] * len(branches)
    errors: dict[int, BaseException] = {}
    queue = iter(enumerate(branches))
    paused = False

    async def work(drain: bool) -> None:
        nonlocal paused
        for index, branch in queue:
            attempt.enter_branch()
            try:
                results[index] = await branch
            except Pause:
                paused = True
            except (Exception, Signal) as error:
                errors[index] = error
            if errors or not drain:
                return

    attempt.gathers += 1
    try:
        if attempt.is_paused_here():
            attempt.pause([])
        workers = min(limit or len(branches), len(branches))
        if workers == 1:
            await work(drain=True)
        elif workers:
            async with asyncio.TaskGroup() as group:
                for _ in range(workers):
                    group.create_task(work(drain=workers < len(branches)))
    finally:
        attempt.gathers -= 1
        for _, branch in queue:
            if isinstance(branch, Coroutine):
                branch.close()
    attempt.execution.check()
    if errors:
        attempt.enter_branch()
        first, *others = (errors[index] for index in sorted(errors))
        if isinstance(first, Exception):
            attempt.blame(first, others)
        raise first
    if paused:
        attempt.pause([])
    return results
