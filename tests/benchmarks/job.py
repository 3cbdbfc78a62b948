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
THREADS = 10
KINDS_OF_ITEM = ["texts", "messages", "dicts", "nested dicts", "mutable models"]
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


SHOP_PROMPT = (
    "You help the customers of a shop that sells bicycles and their parts. Look an order up before "
    "you speak of it, and never promise a date that the carrier has not given. Be brief and kind. "
    "If a customer is angry, or asks for more than the policy allows, hand over to a person."
)
_OTHER_TOOLS = "refund cancel_order change_address add_note send_invoice reserve_part escalate"


def look_up(order: int) -> str:
    """Find an order by its number, and say where it is."""
    return (
        f"Order {order}: one touring frame, two tyres and a brass bell, paid by card on 3 March. It "
        "left our Leeds warehouse on Tuesday, passed the depot at Crewe last night, and is with the "
        "local driver. The carrier expects to deliver between 9 and 13 tomorrow."
    )


def shop_tools():
    """Eight functions. The first changes nothing, and is the only one that gets called."""

    def named(name):
        def act(order: int, reason: str) -> str:
            raise AssertionError(f"{name} was called")

        act.__name__, act.__doc__ = name, f"Do this to an order, and tell the customer: {name}."
        return act

    return [look_up, *map(named, _OTHER_TOOLS.split())]


def shop_question(order):
    return (
        f"Hello, I placed order {order} last week and have heard nothing since. Could you tell me "
        "where it has got to, and whether somebody must be at home for it?"
    )


def shop_answer(messages):
    """What the model says once it has the tool's result. It shows how much history it was sent."""
    return (
        f"Thank you for waiting, after {messages} messages. Your parcel is on its last stretch, and "
        "should reach you tomorrow morning. As it is too large for a letterbox, someone will have to "
        "sign for it. If nobody is in, they leave a slip and try once more on the next working day. "
        "I can also send it to a pick-up point nearby, should that suit you better."
    )


def chat_turns(count):
    """The thread and the question of each turn. The threads take turns."""
    return [(f"thread-{number % THREADS}", shop_question(number)) for number in range(count)]


def chat_answers(count):
    return [shop_answer(4 * (number // THREADS) + 3) for number in range(count)]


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
