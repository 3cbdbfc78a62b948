"""agentgraph, with its default settings."""

from functools import cache
from typing import Any, Literal

from pydantic import BaseModel

from agentgraph import END, Context, Graph, Log, State, open_store
from tests.benchmarks import job as work


class Counter(State):
    limit: int
    count: int = 0


def ping(counter: Counter) -> None:
    counter.count += 1


def pong(counter: Counter) -> Literal["again", "done"]:
    counter.count += 1
    return "again" if counter.count < counter.limit else "done"


def loop_graph(first=ping, second=pong, state=Counter):
    return Graph(state, {first: second, second: {"again": first, "done": END}})


def loop(job):
    graph = loop_graph()
    yield lambda: graph.run(Counter(limit=job.size), max_steps=job.size).state.count


def concurrent(job, nodes):
    graph = loop_graph(*work.in_style(nodes, ping, pong))

    async def one_run():
        return (await graph.arun(Counter(limit=work.STEPS_PER_CONCURRENT_RUN))).state.count

    yield lambda: work.at_once(one_run, job.size)


@cache  # So that the warm-up builds the validators, as for a class at the top of a module.
def chat_parts(items):
    """A state with a history, the node that adds to it, and a function that reads its texts."""
    from agentgraph.models import Message

    class Note(BaseModel):
        speaker: str
        content: str
        tags: list[str]

    def nested(number):
        return {"speaker": "user", "parts": [{"content": work.message_text(number), "tags": ["a"]}]}

    item_type, new_item, text_of = {
        "texts": (str, work.message_text, str),
        "messages": (Message, lambda n: Message("user", work.message_text(n)), lambda m: m.text),
        "dicts": (dict[str, str], work.message_dict, lambda m: m["content"]),
        "nested dicts": (dict[str, Any], nested, lambda m: m["parts"][0]["content"]),
        "mutable models": (
            Note,
            lambda n: Note(**work.message_dict(n), tags=["a"]),
            lambda m: m.content,
        ),
    }[items]
    history_type = list if items == "texts" else Log

    class Chat(State):
        limit: int
        messages: history_type[item_type] = []

    def speak(chat: Chat) -> Literal["again", "done"]:
        chat.messages.append(new_item(len(chat.messages)))
        return "again" if len(chat.messages) < chat.limit else "done"

    return Chat, speak, lambda run: [text_of(message) for message in run.state.messages]


def history(job, items):
    chat, speak, texts_of = chat_parts(items)
    graph = Graph(chat, {speak: {"again": speak, "done": END}})
    with open_store(job.database) as store:
        yield lambda: texts_of(graph.run(chat(limit=job.size), store=store, max_steps=job.size))


def effects(job):
    async def add_up(counter: Counter, ctx: Context[None]) -> None:
        for number in range(counter.limit):
            counter.count = await ctx.effect(str(number), work.add, counter.count, number)

    graph = Graph(Counter, {add_up: END})
    with open_store(job.database) as store:
        yield lambda: str(graph.run(Counter(limit=job.size), store=store).state.count)


def new_agent(url, tools=(work.add,), **options):
    from agentgraph import Agent
    from agentgraph.models import OpenAIChat

    model = OpenAIChat(work.MODEL, base_url=url, api_key=work.API_KEY)
    return Agent(model, work.SYSTEM_PROMPT, tools, display="off", **options)


def tool_loop(job, tool):
    agent = new_agent(job.url, work.in_style(tool, work.add), max_iterations=job.size)

    def converse():
        agent.reset()
        return agent.run(work.query(job.size)).output

    yield converse


def shop_agent(**options):
    from agentgraph import Agent, tool
    from agentgraph.models import Message, Reply, ToolCall

    class ShopModel:
        """A stand-in that calls `look_up`, and then answers."""

        async def generate(self, request, on_text=None):
            count = len(request.messages) - 1
            if request.messages[-1].role == "user":
                call = ToolCall(f"call_{count}", "look_up", f'{{"order": {count}}}')
                return Reply(Message("assistant", tool_calls=(call,)), finish="tool_calls")
            return Reply(Message("assistant", work.shop_answer(count)))

    look_up, *others = work.shop_tools()
    tools = [tool(look_up, read_only=True), *others]
    return Agent(ShopModel(), work.SHOP_PROMPT, tools, name="shop", display="off", **options)


def chat(job, calls):
    turns = work.chat_turns(job.size)

    async def converse():
        return [(await agent.arun(text, thread=thread)).output for thread, text in turns]

    with open_store(job.database) as store:
        agent = shop_agent(store=store)
        if calls == "async":
            yield lambda: work.at_once(converse, 1)[0]
        else:
            yield lambda: [agent.run(text, thread=thread).output for thread, text in turns]


def fan_out(job, branches):
    class Item(State):
        number: int

    class Batch(State):
        width: int
        results: list[int] = []

    async def square(number: int) -> int:
        return number * number

    async def square_item(item: Item) -> None:
        item.number *= item.number

    child = Graph(Item, {square_item: END})

    async def by_effects(batch: Batch, ctx: Context[None]) -> None:
        effects = (ctx.effect(str(n), square, n) for n in range(batch.width))
        batch.results = await ctx.gather(*effects)

    async def by_children(batch: Batch, ctx: Context[None]) -> None:
        children = (ctx.call(str(n), child, Item(number=n)) for n in range(batch.width))
        batch.results = [item.number for item in await ctx.gather(*children)]

    graph = Graph(Batch, {by_effects if branches == "effects" else by_children: END})
    yield lambda: graph.run(Batch(width=job.size)).state.results
