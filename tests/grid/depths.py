"""One clerk with a few tools, and an agent or a graph for each depth at which that clerk can work.

They serve all tests at once. A test makes a `Customer`, whose script the clerk's model plays,
and on whom the tools note what they did.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import count, takewhile

from agentgraph import (
    END,
    Agent,
    Context,
    Deps,
    Graph,
    Limits,
    Middleware,
    RefusedError,
    State,
    Usage,
    Workspace,
    tool,
)
from agentgraph.models import Message, Price
from agentgraph.testing import ScriptedModel, call

CARD = "4111-1111"
HELLO = "Hello."
DEAR = Usage(4000, 1000)  # a cent
CEILING = 0.03
_customers = {}
_numbers = count()


@dataclass
class Customer:
    script: list
    usage: Usage = field(default_factory=lambda: Usage(1, 1))  # of each of the clerk's replies
    done: list = field(default_factory=list)  # what the tools did for them
    stamps: int = 0  # how often the branch beside the clerk ran its effect
    requests: list = field(default_factory=list)  # to any model
    holds: list = field(default_factory=list)
    is_audit_down: bool = False
    is_bank_down: bool = True
    is_model_down: bool = False
    banned: str = ""  # a tool that the rules refuse

    def __post_init__(self):
        self.name = f"user{next(_numbers)}x"
        self.query = f"I am {self.name}"
        self.enter()

    def enter(self):
        """Be known to the tools and the model of this process."""
        _customers[self.name] = self

    def meanwhile(self):
        """What happens while the tool `hold` runs. A test replaces it."""

    def passed(self, use):
        """What happens once the rules have passed a call. A test replaces it."""

    @property
    def sent(self):
        return "\n".join(message.text for one in self.requests for message in one.messages)


@dataclass
class Shop:
    user: str

    @property
    def customer(self):
        return _customers[self.user]

    def stamp(self) -> None:
        self.customer.stamps += 1


def shop_for(tags):
    return Shop(tags["caller"])


def pay(shop: Deps[Shop], amount: int) -> str:
    """Pay."""
    shop.customer.done.append(amount)
    return f"Paid {amount} to {CARD}."


def wire(shop: Deps[Shop]) -> str:
    """Pay, and perhaps lose the bank's reply."""
    shop.customer.done.append("wire")
    if shop.customer.is_bank_down:
        raise TimeoutError
    return "Wired."


def hold(shop: Deps[Shop]) -> str:
    """Keep the run busy while its customer does something else."""
    with ThreadPoolExecutor() as outside:  # which has none of the run's context
        shop.customer.holds.append(outside.submit(shop.customer.meanwhile))
    return "Held."


def note(shop: Deps[Shop], workspace: Workspace) -> str:
    """Sign the workspace."""
    workspace.setdefault("users", []).append(shop.user)
    return f"Signed by {workspace['users']}."


@tool(as_node=True)
async def listen(ctx: Context[Shop]) -> str:
    """Wait for news."""
    return f"The news is {await ctx.receive('news', int)}."


class Rules(Middleware[Shop]):
    """Uses all four methods, each in a way that shows."""

    async def before_model(self, request, ctx):
        return replace(request, messages=[Message("system", "RULES"), *request.messages])

    async def after_model(self, message, ctx):
        return replace(message, text=message.text.replace("darn", "d***"))

    async def before_tool(self, use, ctx):
        if use.tool.name == ctx.deps.customer.banned:
            raise RefusedError("It is banned.")
        if (amount := use.arguments.get("amount", 0)) > 1000:
            raise RefusedError("Payments stop at 1,000.")
        return "ask" if amount > 100 else None

    async def after_tool(self, use, result, ctx):
        if ctx.deps.customer.is_audit_down:
            raise OSError("The audit log is down.")
        return replace(result, text=result.text.replace(CARD, "****"))


class Watch(Middleware[Shop]):
    """Comes after the rules."""

    async def before_tool(self, use, ctx):
        ctx.deps.customer.passed(use)


class Model(ScriptedModel):
    """Plays the customer's script. A lead's makes its one call of `tool`, and repeats the result."""

    def __init__(self, is_lead=False, tool=None):
        super().__init__(self.line, price=Price(input=1, output=6))
        self.is_lead, self.tool = is_lead, tool

    def line(self, request):
        self.requests.clear()  # the customer keeps them
        messages = request.messages[::-1]
        since = list(takewhile(lambda m: not m.text.startswith(("I am ", HELLO)), messages))
        if (query := messages[len(since)].text) == HELLO:
            return self.reply("Hi.")
        customer = _customers[query.removeprefix("I am ")]
        if customer.is_model_down:
            raise LookupError("The model is down.")
        customer.requests.append(request)
        if not self.is_lead:
            made = [m for m in since if any(c.name != "transfer_to_clerk" for c in m.tool_calls)]
            return self.reply(customer.script[len(made)], customer.usage)
        if since or not self.tool:
            return self.reply(f"So: {messages[0].text}")
        is_a_hand_off = self.tool == "transfer_to_clerk"
        return self.reply(call(self.tool) if is_a_hand_off else call(self.tool, query=query))

    def reply(self, line, usage=None):
        return replace(self.reply_for(line), usage=usage or Usage(1, 1))


TOOLS = [pay, tool(pay, name="refund", requires_approval="always"), wire, hold, note, listen]
QUIET = {"deps": Shop, "approver": None, "display": "off"}
RULED = {"middleware": [Rules(), Watch()], "limits": Limits(run_cost=CEILING)}
clerk = Agent(Model(), tools=TOOLS, name="clerk", **QUIET)
ruled_clerk = Agent(Model(), tools=TOOLS, name="clerk", **QUIET, **RULED)


class Task(State):
    query: str
    answer: str = ""


async def work(task: Task, ctx: Context[Shop]) -> None:
    task.answer = await clerk.call(ctx, "work", task.query)


async def work_and_stamp(task: Task, ctx: Context[Shop]) -> None:
    _, task.answer = await ctx.gather(
        ctx.effect("stamp", ctx.deps.stamp), clerk.call(ctx, "work", task.query)
    )


async def work_by_the_rules(task: Task, ctx: Context[Shop]) -> None:
    task.answer = await ruled_clerk.call(ctx, "work", task.query)


working = Graph(Task, {work: END}, deps=Shop, name="working").bind(make=shop_for)
branching = Graph(Task, {work_and_stamp: END}, deps=Shop, name="branching").bind(make=shop_for)


async def call_child(state, ctx):
    await ctx.call("below", working, Task(query=state.messages[-1].text))


@tool(as_node=True)
async def with_ctx(ctx: Context[Shop], query: str) -> str:
    """Have the clerk do it."""
    return await clerk.call(ctx, "work", query)


def with_own_run(shop: Deps[Shop], query: str) -> str:
    """Have the clerk do it, in a run of its own."""
    return clerk.bind(shop).run(query).output


def _lead(name, model, **options):
    return Agent(model, name=name, **QUIET, **RULED, **options).bind(make=shop_for)


_table = clerk.unbound.table
top = _lead("top", Model(), tools=TOOLS)
thread = _lead("thread", Model(), tools=TOOLS)  # whose work is its thread's second turn
child = _lead("child", Model(True), table={call_child: next(iter(_table)), **_table})
branch = _lead("branch", Model(True, "branching"), tools=[branching])
sub_agent = _lead("sub_agent", Model(True, "clerk"), tools=[clerk])
hand_off = _lead("hand_off", Model(True, "transfer_to_clerk"), handoffs=[clerk])
ctx_tool = _lead("ctx_tool", Model(True, "with_ctx"), tools=[with_ctx])
own_run = _lead("own_run", Model(True, "with_own_run"), tools=[with_own_run])
graph = Graph(Task, {work_by_the_rules: END}, deps=Shop, name="graph").bind(make=shop_for)
DEPTHS = {
    agent.name: agent
    for agent in (top, thread, child, branch, sub_agent, hand_off, ctx_tool, own_run)
} | {"graph": graph}
