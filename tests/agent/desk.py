"""An agent for the tests of threads."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from agentgraph import (
    Workspace,
    tool,
)
from agentgraph.models.messages import history_problem
from agentgraph.testing import call
from tests.agent.agents import agent_for

PATIENCE = 30


def texts(messages, role=None):
    return [m.text for m in messages if m.text and role in (None, m.role)]


def echo(request):
    """Calls the tool that a message such as `!pay` names, and else repeats the last message."""
    last = request.messages[-1]
    return call(last.text[1:]) if last.role == "user" and last.text[0] == "!" else f"re {last.text}"


class Desk:
    """An agent whose tool `hold` blocks until it is let go."""

    def __init__(self, store, **options):
        self.paid, self.reached, self.go = [], threading.Event(), threading.Event()

        def hold() -> str:
            self.reached.set()
            assert self.go.wait(PATIENCE)
            return "held"

        def pay(workspace: Workspace) -> str:
            self.paid.append(1)
            workspace["paid"] = workspace.get("paid", 0) + 1
            return f"paid {workspace['paid']}"

        def look(workspace: Workspace) -> str:
            return f"saw {dict(workspace)}"

        tools = [
            hold,
            tool(pay, requires_approval="once"),
            tool(pay, name="tip"),
            tool(look, read_only=True),
        ]
        self.agent = agent_for(echo, tools, store=store, approver=None, name="desk", **options)
        self.store = store

    def say(self, text, thread="t", **options):
        return self.agent.run(text, thread=thread, **options)

    def while_busy(self, *modes):
        """The runs of a held turn and of a message in each of these modes."""
        with ThreadPoolExecutor() as pool:
            runs = [pool.submit(self.say, "!hold")]
            assert self.reached.wait(PATIENCE)
            for number, mode in enumerate(modes, 2):
                runs.append(pool.submit(self.say, f"m{number}", if_busy=mode))
                while len(self.store.runs(thread="t")) < number and not runs[-1].done():
                    time.sleep(0.005)
            self.go.set()
        return [run.result() for run in runs]

    def history(self):
        messages = self.agent.history("t")
        assert history_problem(messages) is None
        return texts(messages)
