"""Answers the quadratic example with the embedded model, or with the server whose URL is given."""

import json
import sys

from agentgraph import AgentGraphError, ReActAgent
from agentgraph.models import LocalModel, OpenAIChat
from graphs import quadratic
from tests.benchmarks.job import API_KEY, MODEL

if __name__ == "__main__":
    model = embedded = LocalModel()
    if urls := sys.argv[1:]:
        limit = embedded.max_tokens
        model = OpenAIChat(
            MODEL, base_url=urls[0], api_key=API_KEY, temperature=0, max_tokens=limit
        )
        model.wants_example = embedded.wants_example  # So that both are sent the same prompts.
    agent = ReActAgent(model, quadratic.SYSTEM_PROMPT, quadratic.agent.tools, display="off")
    try:
        answer = str(agent.run(quadratic.DEFAULT_INPUT))
    except AgentGraphError as error:
        answer = f"{type(error).__name__}: {error}"
    usage = agent.usage
    print(json.dumps([answer, usage.input_tokens, usage.output_tokens]), flush=True)
