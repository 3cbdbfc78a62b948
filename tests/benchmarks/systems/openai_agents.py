"""OpenAI's Agents SDK on Chat Completions, with tracing off."""

from agents import (
    Agent,
    Model,
    ModelResponse,
    OpenAIChatCompletionsModel,
    Runner,
    SQLiteSession,
    Usage,
    function_tool,
    set_tracing_disabled,
)
from agents.testing import assistant_message, function_call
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


class ShopModel(Model):
    async def get_response(self, system_instructions, input, *args, **options):
        count = len(input)
        if input[-1].get("role") == "user":
            item = function_call("look_up", f'{{"order": {count}}}', call_id=f"call_{count}")
        else:
            item = assistant_message(work.shop_answer(count), item_id=f"message_{count}")
        return ModelResponse([item], Usage(), None)

    def stream_response(self, *args, **options):
        raise NotImplementedError


def chat(job, calls):
    tools = list(map(function_tool, work.shop_tools()))
    agent = Agent(name="shop", instructions=work.SHOP_PROMPT, model=ShopModel(), tools=tools)
    sessions = {
        name: SQLiteSession(name, job.database) for name, _ in work.chat_turns(work.THREADS)
    }
    turns = [(text, sessions[thread]) for thread, text in work.chat_turns(job.size)]

    async def converse():
        return [(await Runner.run(agent, text, session=s)).final_output for text, s in turns]

    if calls == "async":
        yield lambda: work.at_once(converse, 1)[0]
    else:
        yield lambda: [Runner.run_sync(agent, text, session=s).final_output for text, s in turns]
    for session in sessions.values():
        session.close()
