"""The same work with no framework: what no system can beat by much."""

import json

from tests.benchmarks import job as work


def ping(state):
    state["count"] += 1
    return pong


def pong(state):
    state["count"] += 1
    return ping if state["count"] < state["limit"] else None


def count_to(limit):
    state, node = {"count": 0, "limit": limit}, ping
    while node:
        node = node(state)
    return state["count"]


def loop(job):
    yield lambda: count_to(job.size)


def loop_after_imports(job):
    from pydantic import BaseModel

    class Counter(BaseModel):  # pydantic loads most of itself for the first model
        count: int

    yield from loop(job)


def concurrent(job):
    async def one_run():
        return count_to(work.STEPS_PER_CONCURRENT_RUN)

    yield lambda: work.at_once(one_run, job.size)


def fan_out(job):
    async def square(numbers):
        return next(numbers) ** 2

    def spread():
        numbers = iter(range(job.size))
        return work.at_once(lambda: square(numbers), job.size)

    yield spread


def effects(job):
    """An intent that is fsynced, the call, and its result."""
    import sqlite3

    db = sqlite3.connect(job.database, isolation_level=None)
    db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE log (line)")

    def add_up():
        total = 0
        for number in range(job.size):
            db.execute("PRAGMA synchronous = FULL")
            db.execute("INSERT INTO log VALUES (?)", (json.dumps([total, number]),))
            total = work.add(total, number)
            db.execute("PRAGMA synchronous = NORMAL")
            db.execute("INSERT INTO log VALUES (?)", (json.dumps(total),))
        return str(total)

    yield add_up
    db.close()


def history(job, synchronous):
    import sqlite3

    db = sqlite3.connect(job.database, isolation_level=None)
    db.executescript(
        f"PRAGMA journal_mode = WAL; PRAGMA synchronous = {synchronous}; CREATE TABLE log (line)"
    )

    def insert():
        messages = [work.message_dict(number) for number in range(job.size)]
        for message in messages:
            db.execute("INSERT INTO log VALUES (?)", [json.dumps(message)])
        return work.contents(messages)

    yield insert
    db.close()


def tool_loop(job, sdk):
    """`create` is the SDK's documented call. `post` skips its walk over the arguments."""
    from openai import OpenAI
    from openai.types.chat import ChatCompletion

    numbers = {"a": {"type": "integer"}, "b": {"type": "integer"}}
    parameters = {"type": "object", "properties": numbers, "required": list(numbers)}
    function = {"name": "add", "description": work.add.__doc__, "parameters": parameters}
    tools = [{"type": "function", "function": function}]

    def complete(**body):
        if sdk == "create":
            return client.chat.completions.create(**body)
        return client.post("/chat/completions", body=body, cast_to=ChatCompletion)

    def converse():
        messages = [
            {"role": "system", "content": work.SYSTEM_PROMPT},
            {"role": "user", "content": work.query(job.size)},
        ]
        while True:
            message = complete(model=work.MODEL, messages=messages, tools=tools).choices[0].message
            if not message.tool_calls:
                return message.content
            messages.append(message.to_dict())
            for call in message.tool_calls:
                total = work.add(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": str(total)})

    with OpenAI(base_url=job.url, api_key=work.API_KEY) as client:
        yield converse
