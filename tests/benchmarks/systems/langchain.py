"""LangChain's agent, with no checkpointer."""

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from tests.benchmarks import job as work


def tool_loop(job):
    model = ChatOpenAI(
        model=work.MODEL, base_url=job.url, api_key=work.API_KEY, use_responses_api=False
    )
    agent = create_agent(model, [work.add], system_prompt=work.SYSTEM_PROMPT)
    start = {"messages": [{"role": "user", "content": work.query(job.size)}]}
    yield lambda: agent.invoke(start, {"recursion_limit": 2 * job.size + 1})["messages"][-1].content
