"""Google's ADK: a workflow of function nodes, on its in-memory runner."""

from google.adk import Event, Workflow
from google.adk.runners import InMemoryRunner
from google.genai import types

from tests.benchmarks import job as work


def loop(job):
    def begin():
        return 0

    def ping(node_input: int):
        return node_input + 1

    def pong(node_input: int):
        return Event(output=node_input + 1, route="again" if node_input + 1 < job.size else "done")

    def end(node_input: int):
        return node_input

    workflow = Workflow(
        name="loop", edges=[("START", begin, ping, pong), (pong, {"again": ping, "done": end})]
    )
    runner = InMemoryRunner(agent=workflow, app_name="loop")

    async def one_run():
        session = await runner.session_service.create_session(app_name="loop", user_id="user")
        message = types.Content(role="user", parts=[types.Part(text="Go.")])
        events = runner.run_async(user_id="user", session_id=session.id, new_message=message)
        return [event.output async for event in events][-1]

    yield lambda: work.at_once(one_run, 1)[0]
