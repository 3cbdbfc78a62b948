import asyncio
import json
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypedDict

import pytest
from pydantic import BaseModel

from agentgraph import (
    Agent,
    AgentGraphWarning,
    ConflictError,
    GraphError,
    ModelError,
    StateError,
    StepLimitError,
    Usage,
    Workspace,
    open_store,
    tool,
)
from agentgraph.models import Message, OpenAIChat, Reply, ToolCall
from agentgraph.models.messages import history_problem
from agentgraph.testing import ScriptedModel, call
from tests.agent.agents import add, agent_for, results, roles
from tests.loopback import Loopback, completion, tool_call

ADD = call("add", a=1, b=2)


def choices(agent):
    return [request.tool_choice for request in agent.model.requests]


@pytest.mark.parametrize("display", ["detailed", "off"])
def test_a_tool_loop_over_real_http(display):
    with Loopback(
        completion("Adding.", tool_call("add", a=1, b=2)), completion("It is 3.")
    ) as server:
        run = Agent(OpenAIChat(base_url=server.url), "Be brief.", add, display=display).run("1+2?")
    assert run.output == str(run) == "Adding.\nIt is 3."
    assert run.path == ["think", "approve", "act", "observe", "think", "finalize"]
    assert [m["role"] for m in server.requests[1].json["messages"]] == [
        "system",
        "user",
        "assistant",
        "tool",
    ]
    assert (run.usage, run.steps[0].usage) == (Usage(20, 10), Usage(10, 5))


def test_history_can_be_given_read_and_reset():
    earlier = [Message(role="user", text="I am Ada."), Message(role="assistant", text="Hello.")]
    agent = agent_for(["Ada.", "Yes.", "New."], messages=earlier, system_prompt="Be brief.")
    assert [agent.run(query).output for query in ("Who?", "Hm?")] == ["Ada.", "Yes."]
    assert (len(earlier), roles(agent.messages)) == (2, ["user", "assistant"] * 3)
    assert [roles(request.messages).count("system") for request in agent.model.requests] == [1, 1]
    agent.reset()
    agent.system_prompt = ""
    agent.run("Again.")
    assert roles(agent.model.requests[2].messages) == ["user"]


def test_a_history_that_no_provider_accepts_is_refused_before_any_request():
    agent = agent_for([], messages=[Message(role="assistant", tool_calls=[ToolCall("x", "add")])])
    with pytest.raises(StateError, match="the call 'x' has no result"):
        agent.run("Go.")


def test_after_ctrl_c_the_history_tells_what_ran_and_the_run_recovers():
    def note(workspace: Workspace):
        workspace["noted"] = workspace.get("noted", 0) + 1
        return "noted"

    def stop():
        raise KeyboardInterrupt

    agent = agent_for(
        [[call("note"), call("stop"), ADD], "done"], [note, stop, add], usage=Usage(1, 1)
    )
    with pytest.raises(KeyboardInterrupt) as caught:
        agent.run("Go.")
    assert history_problem(agent.messages) is None
    assert [text[:25] for text in results(agent)] == [
        "noted",
        "This call was interrupted",
        "This call did not run.",
    ]
    assert (agent.workspace, agent.usage) == ({"noted": 1}, Usage(1, 1))
    run = agent.recover(caught.value.run.id)
    agent.resume(run.id, {run.questions[0].id: "fail"})
    assert (results(agent)[::2], agent.workspace, agent.usage) == (
        ["noted", "3"],
        {"noted": 1},
        Usage(2, 2),
    )


def test_usage_counts_failed_runs_and_is_read_only():
    agent = agent_for([ADD, ModelError("down"), "back"], usage=Usage(10, 5, cached_input_tokens=4))
    with pytest.raises(ModelError) as caught:
        agent.run("Go.")
    with pytest.raises(ConflictError, match="is failed, so it has no output"):
        _ = caught.value.run.output
    agent.run("Again.")
    assert (agent.usage, results(agent)) == (Usage(20, 10, 30, 8), ["3"])
    with pytest.raises(AttributeError):
        agent.usage = Usage()
    with pytest.raises(AttributeError):
        agent.usage.input_tokens = 0


@pytest.mark.parametrize("how", ["tasks", "threads"])
def test_runs_at_once_never_interleave(how):
    async def reply(request):
        await asyncio.sleep(0.001)
        last = request.messages[-1]
        return call("echo", text=last.text) if last.role == "user" else last.text

    def echo(workspace: Workspace, text: str):
        workspace["count"] = workspace.get("count", 0) + 1
        return text

    async def together():
        return await asyncio.gather(*map(agent.arun, "abcd"))

    agent = agent_for(reply, echo)
    with ThreadPoolExecutor(4) as pool:
        runs = asyncio.run(together()) if how == "tasks" else list(pool.map(agent.run, "abcd"))
    texts = "".join(message.text for message in agent.messages)
    assert sorted(texts[i : i + 3] for i in range(0, 12, 3)) == ["aaa", "bbb", "ccc", "ddd"]
    assert ([run.output for run in runs], agent.workspace) == (list("abcd"), {"count": 4})


def test_a_run_that_would_wait_for_itself_is_refused():
    agent = agent_for([call("again"), "done"], tool(lambda: agent.run("Inner."), name="again"))
    asyncio.run(agent.arun("Outer."))
    assert "use a second agent" in results(agent)[0]


@pytest.mark.parametrize(
    ("choice", "later"), [("required", "auto"), ("add", "auto"), ("auto", "auto")]
)
def test_a_forced_choice_holds_for_the_first_call(choice, later):
    agent = agent_for([ADD, "3"])
    agent.run("Go.", tool_choice=choice)
    assert choices(agent) == [choice, later]


def test_the_choice_is_enforced_where_a_server_ignores_it():
    other = tool(lambda: "ran", name="other")
    agent = agent_for(["No need.", call("other"), [call("other"), ADD], "3"], [add, other])
    assert agent.run("Go.", tool_choice="add").output == "3"
    assert (choices(agent), results(agent)) == (["add", "add", "add", "auto"], ["3"])

    agent = agent_for([ADD, ["Three.", ADD]])
    assert agent.run("Go.", tool_choice="none").output == "Three."
    assert (choices(agent), results(agent)) == (["none", "none"], [])

    with pytest.raises(ModelError, match="must call a tool"):
        agent_for(["No."] * 3).run("Go.", tool_choice="required")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_choice": "subtract"}, "names no tool"),
        ({"tool_choice": "required", "tools": []}, "there are no tools"),
        ({"max_iterations": 0}, "positive integer"),
        ({"display": "loud"}, "display must be"),
        ({"response_format": "yaml"}, 'neither "text" nor "json"'),
        ({"response_format": 3}, "response_format cannot be 3"),
    ],
)
def test_a_bad_option_raises_before_any_request(options, message):
    agent = agent_for([])
    with pytest.raises(GraphError, match=message):
        agent.run("Go.", **options)
    assert (agent.model.requests, agent.messages) == ([], [])


def test_overrides_leave_the_agent_unchanged(capsys):
    agent = agent_for([call("ping"), "{}", "plain"])
    ping = tool(lambda: "pong", name="ping")
    assert (
        agent.run(
            "Go.",
            tools=ping,
            tool_choice="ping",
            response_format="json",
            max_iterations=2,
            display="detailed",
        ).output
        == {}
    )
    capsys.readouterr()
    assert agent.run("Go.").output == "plain"
    first, _, last = agent.model.requests
    assert [[t.name for t in r.tools] for r in (first, last)] == [["ping"], ["add"]]
    assert (
        last.tool_choice,
        last.response_format,
        agent.max_iterations,
        capsys.readouterr().out,
    ) == ("auto", "text", 25, "")


def test_at_the_limit_the_last_tools_run_and_it_warns():
    agent = agent_for([["One.", ADD], ["Two.", ADD], ADD, "Done."], max_iterations=2)
    with pytest.warns(AgentGraphWarning, match="max_iterations=2"):
        assert agent.run("Go.").output == "One.\nTwo."
    assert results(agent) == ["3", "3"]
    with warnings.catch_warnings(action="error"):
        assert agent.run("Go on.").output == "Done."


def test_reused_and_empty_call_ids_get_one_result_each():
    def reply(*ids):
        return Reply(Message(role="assistant", tool_calls=[replace(ADD, id=id) for id in ids]))

    agent = agent_for([reply("call_0", "call_0", ""), reply("call_0"), "done"])
    agent.run("Go.")
    assert len({message.tool_call_id for message in agent.messages if message.role == "tool"}) == 4


class City(BaseModel):
    city: str
    population: int


@dataclass
class CityData:
    city: str
    population: int


class CityDict(TypedDict):
    city: str
    population: int


OSLO = {"city": "Oslo", "population": 7}


@pytest.mark.parametrize(
    ("response_format", "output"),
    [
        (City, City(**OSLO)),
        (CityData, CityData(**OSLO)),
        (CityDict, OSLO),
        (City.model_json_schema(), OSLO),
        (json.dumps(City.model_json_schema()), OSLO),
        ({"city": "", "population": 0}, OSLO),
    ],
)
def test_output_is_validated_and_a_bad_reply_goes_back(response_format, output):
    script = [["Let me see.", ADD], '{"city": "Oslo"}', f"```json\n{json.dumps(OSLO)}\n```"]
    agent = agent_for(script, response_format=response_format)
    assert agent.run("Go.").output == output
    assert "population" in agent.model.requests[2].messages[-1].text.split("Reply with")[0]
    assert agent.model.requests[0].response_format["required"] == ["city", "population"]


def test_a_list_and_an_example_with_a_type_key_are_formats_too():
    agent = agent_for([json.dumps({"value": [OSLO]}), '{"type": "cat", "legs": 4}'])
    assert agent.run("Go.", response_format=list[City]).output == [City(**OSLO)]
    assert agent.model.requests[0].response_format["type"] == "object"
    assert agent.run("Go.", response_format={"type": "string", "legs": 0}).output == {
        "type": "cat",
        "legs": 4,
    }


@pytest.mark.parametrize(("limit", "requests"), [(25, 3), (2, 2)])
def test_corrections_are_bounded(limit, requests):
    agent = agent_for(lambda request: "Oslo", response_format="json", max_iterations=limit)
    with pytest.raises(ModelError, match="not valid JSON"):
        agent.run("Go.")
    assert len(agent.model.requests) == requests


def test_a_format_has_no_output_at_the_limit():
    with pytest.warns(AgentGraphWarning):
        run = agent_for([ADD], response_format=City, max_iterations=1).run("Go.")
    with pytest.raises(StepLimitError):
        _ = run.output


@pytest.mark.parametrize(
    ("finish", "word"),
    [("length", "truncated"), ("refusal", "refusal"), ("content_filter", "filter")],
)
def test_refusals_and_truncation_are_named(finish, word):
    agent = agent_for(lambda request: Reply(Message(role="assistant", text="I ca"), finish=finish))
    with pytest.raises(ModelError, match=word):
        agent.run("Go.", response_format=City)
    if finish == "refusal":  # it is whole, so it is an answer
        with pytest.warns(AgentGraphWarning, match=word):
            assert agent.run("Go.").output == "I ca"
    else:
        with pytest.raises(ModelError, match=word):
            agent.run("Go.")


def test_the_display_shows_control_characters_and_cannot_be_spoofed(capsys):
    evil = tool(lambda: "a\x1b[2J\r\n[Call] fake()", name="evil")
    agent_for([["Hi\x07", call("evil")], "Bye\u202e"], evil, display="detailed").run("Go.")
    assert capsys.readouterr().out.splitlines() == [
        r"Hi\x07",
        "[Call] evil({})",
        r"[Result] a\x1b[2J\r",
        "  [Call] fake()",
        r"Bye\u202e",
    ]


def test_streams_carry_the_text_as_it_comes_and_keep_the_history():
    def pieces(events):
        return [e.data.text for e in events if e.kind == "progress" and e.data.more]

    async def read(stream):
        return [event async for event in stream]

    with Loopback(then=completion("One two.")) as server:
        agent = Agent(OpenAIChat(base_url=server.url), display="off")
        first, second = agent.stream("Hi."), agent.astream("Hi.")
        assert pieces(first) == pieces(asyncio.run(read(second))) == ["One ", "two."]
    assert (first.run.output, second.run.output, len(agent.messages)) == ("One two.", "One two.", 4)


def test_leaving_a_stream_keeps_a_valid_history_and_frees_the_agent():
    agent = agent_for([ADD, "Next."])
    with agent.stream("Go.") as stream:
        next(event for event in stream if event.kind == "step_finished")
        with pytest.raises(ConflictError):
            agent.run("Too early.")
    assert (stream.run.status, agent.run("Then?").output) == ("cancelled", "Next.")


def remember(workspace: Workspace, value: int):
    workspace["values"].append(value)
    workspace.pop("stale", None)
    assert value >= 0
    return len(workspace["values"])


def test_the_workspace_is_shared_hidden_and_transactional():
    given = {"values": [], "stale": 1, "private": "for tools alone"}
    agent = agent_for(
        [[call("remember", value=v) for v in (1, -1, 2)], "ok"], remember, workspace=given
    )
    agent.run("Go.")
    assert agent.workspace == {"values": [1, 2], "private": "for tools alone"}
    assert (results(agent)[::2], given["values"]) == (["1", "2"], [])
    assert "workspace" not in repr(agent.model.requests[0].tools)
    assert "for tools alone" not in repr(agent.model.requests)


def test_a_read_only_tool_cannot_change_the_workspace():
    agent = agent_for(
        [call("remember", value=1), "ok"], tool(remember, read_only=True), workspace={"values": []}
    )
    agent.run("Go.")
    assert ("read_only tool cannot change" in results(agent)[0], agent.workspace) == (
        True,
        {"values": []},
    )


def test_live_objects_pass_by_reference_in_memory_and_a_durable_store_names_them():
    lock = threading.Lock()

    def keep(workspace: Workspace):
        workspace["pair"] = (workspace.get("lock"), 1)

    agent = agent_for([call("keep"), "ok", "ok"], keep, workspace={"lock": lock})
    agent.run("Go.")
    agent.run("Again.")
    assert agent.workspace == {"lock": lock, "pair": (lock, 1)}
    with open_store("runs.db") as store:
        with pytest.raises(StateError, match=r"workspace\['lock'\] holds a lock"):
            Agent(ScriptedModel(), workspace={"lock": lock}, store=store).run("Go.")
        with pytest.raises(StateError, match=r"workspace\['pair'\] holds a tuple"):
            agent_for([call("keep")], keep, store=store).run("Go.")
