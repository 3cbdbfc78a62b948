"""pydantic-ai on Chat Completions, with no instrumentation."""

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.benchmarks import job as work

Agent.instrument_all(False)


def tool_loop(job, tool):
    provider = OpenAIProvider(base_url=job.url, api_key=work.API_KEY)
    model = OpenAIChatModel(work.MODEL, provider=provider)
    agent = Agent(model, instructions=work.SYSTEM_PROMPT, tools=work.in_style(tool, work.add))
    yield lambda: agent.run_sync(work.query(job.size)).output
