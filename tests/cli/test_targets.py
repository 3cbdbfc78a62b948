import sys
from pathlib import Path

import pytest

from agentgraph import open_store
from agentgraph.support.extras import how_to_install
from agentgraph.targets.actions import Answer
from agentgraph.targets.target import load_target, target_of
from tests.cli.driving import cli, cli_json, edit, refusal, write
from tests.cli.samples import COUNTER, MAILER
from tests.loopback import completion, tool_call


def doubled(target):
    return cli_json("run", target, '{"n": 2}')["state"]["n"]


@pytest.mark.parametrize(
    "target",
    [
        "app/count.py",
        "app/count.py:graph",
        "app/count.py:build",
        "app.count:graph",
        "app.count:build",
    ],
)
def test_the_forms_of_a_target(target):
    write("app/count.py", COUNTER + "def build(): return graph")
    assert doubled(target) == 4


@pytest.mark.parametrize("name", ["json.py", "my-graph.v2.py", "a: b/graph.py", "__main__.py"])
def test_any_file_name_will_do(name):
    write(name, COUNTER)
    assert doubled(name) == 4


@pytest.mark.parametrize("module", ["parts", ".parts", "shop.parts"])
def test_a_file_imports_its_siblings(module):
    write("src/shop/__init__.py", "")
    write("src/shop/parts.py", COUNTER)
    write("src/shop/main.py", f"from {module} import graph")
    assert doubled("src/shop/main.py") == 4


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("", "refnud", "or one of calculator, "),
        ("", "gone.py", "There is no file"),
        ("", "gone.away:graph", "There is no module 'gone.away'"),
        ("", "mine.py", "mine.py has no Graph or Agent"),
        (COUNTER, "mine.py:grpah", "mine.py has no 'grpah'. Use one of: graph."),
        (COUNTER, "mine.py:double", "Name a plain function without arguments"),
        (COUNTER + "b = graph.bind(1)", "mine.py", "has graph, b. Name one, as in mine.py:b."),
        ("def f(): return 1", "mine.py:f", "mine.py:f returned a value of type int"),
        ("raise SystemExit(0)", "mine.py", "mine.py exits as it is loaded"),
        ("x = (", "mine.py", "mine.py, line 1)"),
        ("x = 1\nimport not_there", "mine:graph", "mine.py, line 2, in <module>)"),
        (COUNTER.replace("END})", "double})"), "mine.py", "END"),
    ],
)
def test_a_bad_target_is_one_line(source, target, message):
    write("mine.py", source)
    assert message in refusal("run", target)


def test_runs_of_one_bundled_agent_share_no_history(server):
    server.play(completion("One."), completion("Two."))
    cli("run", "calculator", "first")
    cli("run", "calculator", "second")
    assert [m["content"] for m in server.requests[1].json["messages"][1:]] == ["second"]


@pytest.mark.parametrize(
    ("in_code", "variable", "option", "model", "reason"),
    [
        ("openai:own", "openai:set", "openai:asked", "openai:asked", "--model names it"),
        ("auto", "nonsense", "openai:asked", "openai:asked", "--model names it"),
        ("openai:own", "openai:set", None, "openai:set", "AGENTGRAPH_MODEL is set"),
        ("openai:own", "", None, "OpenAIChat(own) at 127.0.0.1", "the agent's code names it"),
        ("openai:own", "openai:set", "code", "OpenAIChat(own) at 127.0.0.1", "the agent's code names it"),
        ("auto", "", None, "openai:gpt-4.1-mini", "OPENAI_API_KEY is set"),
    ],
)  # fmt: skip
def test_the_choice_of_model(server, monkeypatch, in_code, variable, option, model, reason):
    write("mailer.py", MAILER.replace("auto", in_code))
    monkeypatch.setenv("AGENTGRAPH_MODEL", variable)
    server.play(completion("Hi."))
    result = cli("run", "mailer.py", "Hi", *(["--model", option] if option else []))
    assert result.stderr.splitlines()[0] == f"Model: {model}, because {reason}"
    assert server.requests[0].json["model"] in model


def test_without_a_key_the_model_is_the_embedded_one():
    target = load_target("calculator")
    assert (target.origin.model, target.model_reason) == ("local", "no OPENAI_API_KEY was found")
    assert type(target.agent.model).__name__ == "LocalModel"


@pytest.mark.parametrize("target", ["calculator", "refund"])
def test_an_unknown_model_is_refused(target):
    assert "Unknown model 'gpt-4'" in refusal("run", target, "--model", "gpt-4")


def pause_mailer(server, *options, model="auto"):
    write("mailer.py", MAILER.replace("auto", model))
    server.play(completion("", tool_call("send", to="ada")))
    cli("run", "mailer.py", "Mail Ada", *options, code=3)


def test_a_run_keeps_its_model_until_another_is_asked_for(server, monkeypatch):
    pause_mailer(server, "--model", "openai:first")
    monkeypatch.setenv("AGENTGRAPH_MODEL", "openai:other")
    server.play(*(completion("", tool_call("send", to=to)) for to in "bc"), completion("Done."))
    assert "because the run began with it" in cli("approve", "last", code=3).stderr
    cli("approve", "last", "--model", "openai:second", code=3)
    cli("approve", "last")
    assert [r.json["model"] for r in server.requests] == ["first", "first", "second", "second"]


def test_a_model_changed_in_the_code_needs_consent(server):
    pause_mailer(server, model="openai:first")
    edit("mailer.py", "first", "second")
    assert "accept it with --model code" in refusal("approve", "last")
    server.play(completion("Done."))
    cli("approve", "last", "--model", "code")
    assert server.requests[-1].json["model"] == "second"


def test_another_host_needs_consent(server, monkeypatch):
    pause_mailer(server)
    monkeypatch.setenv("OPENAI_BASE_URL", server.url.replace("127.0.0.1", "localhost"))
    assert "would go on with OpenAIChat(gpt-4.1-mini) at localhost" in refusal("approve", "last")
    assert len(server.requests) == 1


def test_an_agent_inside_a_graph_keeps_its_model_too(server, monkeypatch):
    write(
        "outer.py",
        """
        from agentgraph import END, Agent, Context, Graph, State

        class Job(State):
            model: str = ""

        async def work(job: Job, ctx: Context[None]) -> None:
            await ctx.ask("go", "Go?", answer=bool)
            job.model = Agent("auto").model.name

        graph = Graph(Job, {work: END})
        """,
    )
    cli("run", "outer.py", "--model", "openai:first", code=3)
    monkeypatch.setenv("AGENTGRAPH_MODEL", "openai:other")
    assert cli_json("approve", "last")["state"] == {"model": "first"}


def test_a_run_goes_on_in_the_folder_where_it_began(server, monkeypatch, tmp_path):
    pause_mailer(server)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    server.play(completion("Done."))
    cli("approve", "last", "--store", "../.agentgraph/runs.db", "--draw", "run.svg")
    assert (tmp_path / "sent.txt").read_text() == "ada\n"
    assert [path.name for path in Path().iterdir()] == ["run.svg"]


def test_a_moved_project_goes_on_with_a_named_target(monkeypatch, tmp_path):
    Path("old").mkdir()
    monkeypatch.chdir("old")
    cli("run", "refund", code=3)
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new"))
    assert "which is gone. Name its code with --target" in refusal("approve", "last")
    assert cli_json("approve", "last", "--target", "refund")["status"] == "done"


def test_targets_serve_other_programs_than_the_command():
    with open_store("runs.db") as store:
        run = load_target("refund").run({"amount": 5}, store=store)
        target = target_of(store.find(run.id))
        run = Answer({run.questions[0].id: False}, by="web").by_code(run, target, lambda _: None)
    assert run.path == ["triage", "review"]


def test_a_file_that_its_package_imports():
    write("shop/__init__.py", "from .main import graph")
    write("shop/parts.py", COUNTER)
    write("shop/main.py", "print('loading')\nfrom .parts import graph")
    assert cli("run", "shop/main.py", "--json").stderr.count("loading") == 1


def test_two_targets_in_one_file_share_its_module():
    write("both.py", COUNTER + "other = Graph(Count, {double: END}, name='other')")
    one, other = (load_target(f"both.py:{name}").subject for name in ("graph", "other"))
    assert one.state_type is other.state_type


def test_a_file_that_failed_to_load_is_tried_again():
    write("count.py", "1 / 0")
    with pytest.raises(ZeroDivisionError):
        load_target("count.py")
    write("count.py", COUNTER)
    assert load_target("count.py").name == "Count"


def test_a_command_that_an_error_offers_ends_its_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    write(
        "traced.py",
        COUNTER + "from agentgraph.view import trace_run\ntrace_run(graph.run(Count()).record)",
    )
    line = refusal("run", "traced.py")
    assert "traced.py, line 12" in line
    assert line.endswith(how_to_install("otel"))
