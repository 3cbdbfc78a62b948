"""One connection pool for each event loop, shared by all models and closed with its loop.

A connection works only in the loop that opened it, and only that loop can close it.
"""

import asyncio
import atexit
import os
from collections.abc import AsyncGenerator
from functools import cache

import httpx2

# Loading the certificates takes tens of milliseconds, too long to repeat for each loop.
tls_context = cache(httpx2.create_ssl_context)
_LIMITS = httpx2.Limits(max_connections=1000, max_keepalive_connections=100)


class Pool:
    """The HTTP client of one loop."""

    def __init__(self) -> None:
        self.http = httpx2.AsyncClient(verify=tls_context(), limits=_LIMITS)
        self.process = os.getpid()
        self.lifetime = self._live()

    async def _live(self) -> AsyncGenerator[None, None]:
        # A loop has no hook for its shutdown, except that it closes its open generators.
        loop = asyncio.get_running_loop()
        try:
            yield
        finally:
            _pools.pop(loop, None)
            await self.http.aclose()


_pools: dict[asyncio.AbstractEventLoop, Pool] = {}


async def current_pool() -> httpx2.AsyncClient:
    """The HTTP client of the running loop."""
    loop = asyncio.get_running_loop()
    pool = _pools.get(loop)
    if pool is None:
        # A loop that was closed without a shutdown leaves its sockets to the garbage collector.
        for other in list(_pools):
            if other.is_closed():
                _pools.pop(other, None)
        pool = _pools[loop] = Pool()
        await anext(pool.lifetime)
    return pool.http


@atexit.register
def _close_idle_pools() -> None:
    for loop, pool in list(_pools.items()):
        # The sockets that a forked process inherits are still its parent's.
        if pool.process == os.getpid() and not loop.is_closed() and not loop.is_running():
            loop.run_until_complete(pool.lifetime.aclose())
