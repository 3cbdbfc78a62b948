"""A shop whose stand-in for a model obeys single words. It keeps its books in files, for any process."""

import asyncio
import json
from pathlib import Path

from agentgraph import Agent, ModelError, tool
from agentgraph.models import Message, Reply, ToolCall


def note(book, line):
    """Add a line, and give how often the book has it."""
    with Path(book).open("a") as file:
        file.write(f"{line}\n")
    return lines(book).count(str(line))


def lines(book):
    return Path(book).read_text().splitlines() if Path(book).exists() else []


def pay(amount: int) -> str:
    """Pay."""
    note("paid", amount)
    return f"Paid {amount}."


refund = tool(pay, name="refund", requires_approval="always")


class Clerk:
    """`pay 5` calls that tool. `slow` says a word, and the rest once there is a file `go`."""

    def __init__(self):
        self.requests = []

    async def generate(self, request, on_text=None):
        self.requests.append(request)
        last, on_text = request.messages[-1], on_text or len
        count, words, calls = note("asked", last.text), last.text.split(), ()
        files = len(last.images) + len(last.documents)
        text = f"Reply {count} to {last.text}" + f" and {files} files" * bool(files)
        if last.role == "tool":
            words, text = [], f"So: {last.text}"
        if words == ["fail"] and count == 1:
            raise ModelError("Overloaded.", status=529)
        if words == ["cut"]:
            on_text("Paying now.")
            cut = (ToolCall("c", "pay", '{"amo'),)
            return Reply(Message("assistant", "Paying now.", cut), finish="length")
        if words[:2] == ["That", "reply"]:
            text = "I cannot."
        if words[:1] == ["slow"]:
            on_text("Well, ")
            while not Path("go").exists():
                await asyncio.sleep(0.02)
        if words[-1:] and words[-1].isdigit():
            pairs = zip(words[len(words) % 2 :: 2], words[len(words) % 2 + 1 :: 2], strict=True)
            calls = [ToolCall(f"c{n}", name, json.dumps({"amount": int(n)})) for name, n in pairs]
            text = ""
        on_text(text)
        return Reply(Message("assistant", "Well, " * (words[:1] == ["slow"]) + text, tuple(calls)))


def shop(**options):
    from agentgraph.serve import Served

    return Served(Agent(Clerk(), tools=[pay, refund], name="shop"), **options)


def app():
    """For uvicorn. It serves the files in `page` too."""
    from fastapi.staticfiles import StaticFiles

    from agentgraph import open_store
    from agentgraph.serve import Caller, make_app

    ada = Caller("ada", may_answer=True)
    made = make_app(shop(show_tools=[pay]), store=open_store("runs.db"), authenticate=lambda _: ada)
    Path("page").mkdir(exist_ok=True)
    made.mount("/page", StaticFiles(directory="page", html=True))
    return made
