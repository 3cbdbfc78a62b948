"""A run that an earlier release paused on an MCP or skill tool's approval still resumes.

The files in paused/ were made by `record` under formats 1 and 2. Never make them again.
"""

import shutil
from pathlib import Path

import pytest

from agentgraph import Agent, Decision, open_store, tool
from agentgraph.testing import ScriptedModel, call
from agentgraph.tools import MCPServer, Skills
from tests.kit import answer
from tests.tools.servers import COMMAND, calls, needs_mcp

pytestmark = needs_mcp
SAMPLES = Path(__file__).parent / "paused"
ADD, LOAD = call("add", a=1, b=2), call("load_skill", name="tea")
READ = call("read_skill_file", name="tea", path="times.txt")


def helper(server, store, script):
    Path("tea").mkdir(exist_ok=True)
    Path("tea/SKILL.md").write_text("---\nname: tea\ndescription: Make tea.\n---\nBoil water.")
    Path("tea/times.txt").write_text("Three minutes.")
    skills = [tool(each, requires_approval="once") for each in Skills("tea").tools]
    options = {"store": store, "display": "off", "approver": None, "name": "helper"}
    return Agent(ScriptedModel(script), "Help.", [*server.tools, *skills], **options)


def connect():
    return MCPServer(COMMAND, only=["add"], requires_approval="once")


def record(format):
    with connect() as server, open_store(SAMPLES / f"format-{format}.db") as store:
        for name, wanted in {"add": ADD, "load": LOAD, "read": READ}.items():
            helper(server, store, [wanted]).run(name)
        if format == 2:  # which has threads
            agent = helper(server, store, [ADD, LOAD, "Done."])
            run = agent.run("trust", thread="ada")
            for _ in range(2):
                run = answer(agent, run, Decision(True, permanent=True))


@pytest.mark.parametrize("format", [1, 2])
def test_each_paused_call_runs_once_it_is_approved(format):
    shutil.copy(SAMPLES / f"format-{format}.db", "runs.db")
    results = []
    with connect() as server, open_store("runs.db") as store:
        for paused in store.runs(status="paused"):
            agent = helper(server, store, ["Done."])
            run = answer(agent, agent.load(paused.id), True)
            assert (run.status, run.output) == ("done", "Done.")
            results.append(run.state.messages[-2].text.partition("\n")[0])
    assert (sorted(results), calls()) == (["3", "Boil water.", "Three minutes."], ["add"])


def test_an_approval_for_a_whole_thread_still_holds():
    shutil.copy(SAMPLES / "format-2.db", "runs.db")
    with connect() as server, open_store("runs.db") as store:
        run = helper(server, store, [ADD, LOAD, "Done."]).run("Again.", thread="ada")
    assert (run.status, calls()) == ("done", ["add"])
