"""A support desk for the tests of backtest. Its scripted model follows the plan in each query."""

import json

from agentgraph import Agent, Usage, open_store, tool
from agentgraph.models import Price
from agentgraph.testing import ScriptedModel, call


def plan(*rounds):
    """A query that asks for these calls, round by round. A round is one call or a list of them."""
    rounds = [r if isinstance(r, list) else [r] for r in rounds]
    return json.dumps([[[c.name, json.loads(c.arguments)] for c in r] for r in rounds])


def follower(edit=lambda rounds: rounds, answer="Done.", **options):
    """A model that makes the calls of the last plan, after `edit` has had its say."""

    def reply(request):
        asked = max(i for i, m in enumerate(request.messages) if m.text.startswith(("[[", "[]")))
        rounds = edit(json.loads(request.messages[asked].text))
        made = sum(bool(message.tool_calls) for message in request.messages[asked:])
        if made < len(rounds):
            return [call(name, **arguments) for name, arguments in rounds[made]]
        return answer(request) if callable(answer) else answer

    return ScriptedModel(reply, **{"usage": Usage(1000, 0), "price": Price(10, 10)} | options)


def instead(*rounds):
    return follower(lambda _: json.loads(plan(*rounds)))


def results_seen(request):
    return " ".join(message.text for message in request.messages if message.role == "tool")


class Desk:
    """Tools that note each real call, and a store for the recorded runs."""

    def __init__(self, store=None):
        self.store = store or open_store()
        self.written, self.read = [], []

        def balance(account: str = "main") -> str:
            self.read.append(account)
            return f"{account}:{len(self.written)}:{len(self.read)}"

        def refund(amount: float, currency: str = "USD") -> str:
            self.written.append(("refund", amount))
            return f"receipt-{len(self.written)}"

        def email(to: str, body: str = "") -> str:
            self.written.append(("email", to))
            return "sent"

        def label(text: str) -> str:
            self.written.append(("label", text))
            return "labelled"

        self.tools = {
            "balance": tool(balance, read_only=True),
            "refund": tool(refund, requires_approval=lambda amount: amount > 100),
            "email": tool(email),
            "label": tool(label, idempotent=True),
        }

    def agent(self, model=None, *more, **options):
        tools = self.tools | {one.name: one for one in more}
        options = {"name": "desk", "display": "off", "approver": lambda *_: True} | options
        return Agent(model or follower(), "Help.", list(tools.values()), **options)

    def record(self, *rounds, agent=None, **options):
        """A real run, after which the notes of real calls are empty again."""
        run = (agent or self.agent()).run(plan(*rounds), store=self.store, **options)
        self.written.clear()
        self.read.clear()
        return run
