"""LangGraph, on TypedDict state, which is its fastest. The history and the chat have a checkpointer."""

import asyncio
import operator
from typing import Annotated, TypedDict

from langgraph.graph import END, START, StateGraph
from langgraph.types import Send

from tests.benchmarks import job as work


class Counter(TypedDict):
    limit: int
    count: int


def increment(state: Counter):
    return {"count": state["count"] + 1}


def after_pong(state: Counter):
    return "ping" if state["count"] < state["limit"] else END


def loop_graph(step=increment, route=after_pong):
    builder = StateGraph(Counter).add_node("ping", step).add_node("pong", step)
    builder.add_edge(START, "ping").add_edge("ping", "pong")
    return builder.add_conditional_edges("pong", route, ["ping", END]).compile()


def loop(job):
    graph, config = loop_graph(), {"recursion_limit": job.size + 1}
    yield lambda: graph.invoke({"count": 0, "limit": job.size}, config)["count"]


def concurrent(job, nodes):
    graph = loop_graph(*work.in_style(nodes, increment, after_pong))

    async def one_run():
        return (await graph.ainvoke({"count": 0, "limit": work.STEPS_PER_CONCURRENT_RUN}))["count"]

    yield lambda: work.at_once(one_run, job.size)


def extend(messages, writes):
    return messages + [message for write in writes for message in write]


def history(job, setup):
    from langgraph.channels.delta import DeltaChannel
    from langgraph.checkpoint.sqlite import SqliteSaver

    channel = {
        "default": operator.add,
        "delta channel": DeltaChannel(extend),
        "tuned": DeltaChannel(extend, snapshot_frequency=job.size * 2),
    }[setup]

    class Chat(TypedDict):
        messages: Annotated[list, channel]

    def speak(state: Chat):
        return {"messages": [work.message_dict(len(state["messages"]))]}

    def after_speaking(state: Chat):
        return "speak" if len(state["messages"]) < job.size else END

    builder = StateGraph(Chat).add_node(speak).add_edge(START, "speak")
    builder.add_conditional_edges("speak", after_speaking, ["speak", END])
    config = {"recursion_limit": job.size + 1, "configurable": {"thread_id": "1"}}
    with SqliteSaver.from_conn_string(job.database) as saver:
        if setup == "tuned":
            saver.conn.executescript(work.FEW_FSYNCS)
        saver.setup()
        graph = builder.compile(checkpointer=saver)
        yield lambda: work.contents(graph.invoke({"messages": []}, config)["messages"])


def shop_agent(saver):
    from langchain.agents import create_agent
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult

    class ShopModel(BaseChatModel):
        _llm_type = "shop"

        def bind_tools(self, tools, **options):
            return self

        def _generate(self, messages, *args, **options):
            count = len(messages) - 1
            if messages[-1].type == "human":
                call = {"id": f"call_{count}", "name": "look_up", "args": {"order": count}}
                reply = AIMessage("", tool_calls=[call])
            else:
                reply = AIMessage(work.shop_answer(count))
            return ChatResult(generations=[ChatGeneration(message=reply)])

        async def _agenerate(self, messages, *args, **options):
            return self._generate(messages)

    tools = work.shop_tools()
    return create_agent(ShopModel(), tools, system_prompt=work.SHOP_PROMPT, checkpointer=saver)


def chat(job, calls):
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    turns = [
        ({"messages": [{"role": "user", "content": text}]}, {"configurable": {"thread_id": thread}})
        for thread, text in work.chat_turns(job.size)
    ]

    async def converse():
        async with AsyncSqliteSaver.from_conn_string(job.database) as saver:
            await saver.setup()
            agent = shop_agent(saver)
            job.stopwatch.start()
            answers = [(await agent.ainvoke(*turn))["messages"][-1].content for turn in turns]
            job.stopwatch.stop()
        return answers

    if calls == "async":
        yield lambda: asyncio.run(converse())
        return
    with SqliteSaver.from_conn_string(job.database) as saver:
        saver.setup()
        agent = shop_agent(saver)
        yield lambda: [agent.invoke(*turn)["messages"][-1].content for turn in turns]


def fan_out(job, nodes):
    class Batch(TypedDict):
        width: int
        results: Annotated[list, operator.add]

    def square(number: int):
        return {"results": [number * number]}

    def spread(state: Batch):
        return [Send("square", number) for number in range(state["width"])]

    square, spread = work.in_style(nodes, square, spread)
    builder = StateGraph(Batch).add_node("square", square).add_edge("square", END)
    graph = builder.add_conditional_edges(START, spread, ["square"]).compile()
    if nodes == "async":
        yield lambda: asyncio.run(graph.ainvoke({"width": job.size}))["results"]
    else:
        yield lambda: graph.invoke({"width": job.size})["results"]
