"""OpenAI's Agents SDK on Chat Completions, with tracing off."""

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

from tests.benchmarks import job as work

set_tracing_disabled(True)


def tool_loop(job, tool):
    client = AsyncOpenAI(base_url=job.url, api_key=work.API_KEY)
    agent = Agent(
        name="Adder",
        instructions=work.SYSTEM_PROMPT,
        model=OpenAIChatCompletionsModel(work.MODEL, client),
        tools=list(map(function_tool, work.in_style(tool, work.add))),
    )
    yield lambda: Runner.run_sync(agent, work.query(job.size), max_turns=job.size).final_output
