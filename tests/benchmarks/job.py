"""What every system is given to do, and the answers that it must reach.

A system's workload is a generator. It takes a `Job`, sets up, yields the function to time, and
cleans up. The function gives the result. This module is imported by timed new processes, so it
imports next to nothing.
"""

import time
from functools import wraps

STEPS_PER_CONCURRENT_RUN = 10
STEPS_BESIDE_LARGE_STATE = 200
TURNS = 20
FEW_TURNS = 3
KINDS_OF_ITEM = ["messages", "dicts", "nested dicts", "mutable models"]
MESSAGE_BYTES = 1024
FEW_FSYNCS = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
MODEL = "loopback"
API_KEY = "unused"
SYSTEM_PROMPT = "Use the tool."


class Stopwatch:
    """CPU seconds of all threads, and wall seconds. A workload may narrow what it covers."""

    def start(self):
        self._elapsed = None
        self._started = time.process_time(), time.perf_counter()

    def stop(self):
        """The CPU and wall time from the last `start` to the first `stop` after it."""
        cpu, wall = self._started
        self._elapsed = self._elapsed or (time.process_time() - cpu, time.perf_counter() - wall)
        return self._elapsed


class Job:
    """A size, an empty folder and the model server's URL. `notes` takes further measurements."""

    def __init__(self, size, folder=None, url=None):
        self.size = size
        self.database = f"{folder}/runs.db"
        self.url = url
        self.stopwatch = Stopwatch()
        self.notes = {}


def message_text(number):
    return f"Message {number} ".ljust(MESSAGE_BYTES, "x")


def message_dict(number):
    # With a "role" key, LangGraph's delta channel would also pay to build message objects.
    return {"speaker": "user", "content": message_text(number)}


def contents(message_dicts):
    return [message["content"] for message in message_dicts]


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def query(turns):
    """What makes the model server take `turns` requests: calls of `add`, then the answer."""
    return f"Take this many turns: {turns}"


def answer(turns):
    return str(sum(range(turns)))


def texts(count):
    return [message_text(number) for number in range(count)]


def squares(count):
    return [number * number for number in range(count)]


def at_once(start_run, count):
    """The results of `count` concurrent calls of an async function, on a new event loop."""
    import asyncio

    async def gather():
        return await asyncio.gather(*(start_run() for _ in range(count)))

    return asyncio.run(gather())


def in_style(style, *functions):
    """Sync functions as they are or, if `style` is "async", their async twins."""
    return [_as_async(function) if style == "async" else function for function in functions]


def _as_async(function):
    @wraps(function)
    async def twin(*args, **kwargs):
        return function(*args, **kwargs)

    return twin
