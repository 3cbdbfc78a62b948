"""Tracebacks, and runs that must not look healthier than they are."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from agentgraph import END, Agent, Context, Graph, State, open_store
from agentgraph.cli.app import app
from agentgraph.graph.shape import Summary
from agentgraph.testing import ScriptedModel, call
from agentgraph.view import diff_text, draw_diff, draw_traffic, step_table
from tests.view import agents, samples
from tests.view.samples import Count, Order


def command(*words):
    return CliRunner().invoke(app, [*words, "--store", "runs.db"]).stdout


def failure_of(fn, store=None):
    with pytest.raises(Exception) as raised:
        Graph(Count, {fn: END}).run(Count(), store=store)
    return raised.value.run


def test_show_has_the_users_frames_first_and_the_cause():
    with open_store("runs.db") as store:
        agents.deep_failure(store)
    table, _, why = command("show", "last").partition("It failed ")
    lines = [line.strip() for line in why.splitlines()]
    assert table.splitlines()[4].strip() == "child aisle 57: shelf"
    assert lines[0] == "in step 0 (price) of aisle 57 > shelf 1:"
    assert lines[1] == "LookupError: the price list is damaged"
    assert lines[2].endswith(" in parse_price")
    assert lines[3] == 'raise LookupError("the price list is damaged") from error'
    assert "Caused by ValueError: could not convert string to float: 'n/a'" in lines
    assert "agentgraph/engine" not in why
    traceback = json.loads(command("show", "last", "--json"))["traceback"]
    assert traceback["cause"]["frames"][0]["code"] == "return float(text)"


def test_a_group_shows_each_member_and_library_frames_come_last():
    def check(count: Count) -> None:
        errors = []
        for attempt in (lambda: json.loads("{"), lambda: 1 / count.n):
            try:
                attempt()
            except Exception as error:
                errors.append(error)
        raise ExceptionGroup("checks", errors)

    with open_store("runs.db") as store:
        failure_of(check, store)
    why = command("show", "last").partition("It failed ")[2]
    marks = ["| 1. JSONDecodeError", "in <lambda>", "In libraries:", "json/decoder.py", "| 2. Zero"]
    assert sorted(marks, key=why.index) == marks


def test_a_traceback_holds_no_local_and_no_secret(monkeypatch):
    monkeypatch.setenv("BANK_API_KEY", "k3y-written-out")

    def connect(*words, **settings):
        raise OSError("no line")

    def work(count: Count) -> None:
        private = "diag" + "nosis"
        connect("k3y-written-out", "ftp://me:pa55@h", private, password="hunter2", user="ada")

    run = failure_of(work)
    run.store.export(run.id, file := Path("run.jsonl"))
    text = file.read_text()
    assert not [word for word in ("k3y-written", "pa55", "hunter2", "diagnosis") if word in text]
    assert run.error.frames[-2].code.endswith('password="[redacted]", user="ada")')


def test_an_endless_recursion_keeps_both_ends_of_its_traceback():
    def work(count: Count) -> None:
        def down():
            down()

        down()

    frames = failure_of(work).error.frames
    assert (len(frames), frames[0].function, frames[-1].function) == (50, "work", "down")


def test_a_rejected_call_is_marked_and_one_that_raised_is_not_rejected():
    script = [
        [call("nothing"), call("look_up", order="x"), call("parse_price", text="x")],
        "Sorry.",
    ]
    agent = Agent(ScriptedModel(script), tools=[agents.look_up, agents.parse_price], display="off")
    run = agent.run("Go")
    picture, table = run.draw().dot, step_table(run.record)
    for words in ("nothing rejected", "look_up rejected", "parse_price failed"):
        assert words in picture
    assert "parse_price rejected" not in picture
    assert "rejected nothing({}): Error: there is no tool" in table


def test_a_run_at_max_iterations_is_not_plainly_done():
    store = open_store()
    with pytest.warns(match="max_iterations"):
        run = agents.support(store).run("damaged", max_iterations=1)
    assert " no answer " in run.draw().dot
    assert " done " not in run.draw().dot
    assert step_table(run.record).splitlines()[-1].startswith("no answer after")
    assert store.info(run.id).problem == "It reached max_iterations=1 with no answer."


def test_a_done_run_says_what_is_still_in_doubt():
    def wire() -> None:
        raise TimeoutError

    async def pay(count: Count, ctx: Context[None]) -> None:
        await ctx.effect("wire", wire)

    run = Graph(Count, {pay: {None: END, TimeoutError: END}}).run(Count())
    assert run.store.info(run.id).problem == "wire may or may not have taken place."
    assert " in doubt " in run.draw().dot


def test_a_crashed_run_is_drawn_as_crashed():
    with open_store("runs.db") as store:
        run = samples.counter.run(Count())
        run.store.export(run.id, file := Path("run.jsonl"))
        file.write_text("".join(file.read_text().splitlines(keepends=True)[:2]))
        assert "crashed here" in store.import_run(file).draw().dot
    assert "1  tick  (crashed)" in command("show", "last")
    command("draw", "tests.view.samples:counter", "runs.dot", "--runs")
    assert "1 crashed" in Path("runs.dot").read_text("utf-8")


def buying(trouble):
    async def buy(count: Count, ctx: Context[None]) -> None:
        if trouble:
            await ctx.call("order", samples.orders, Order(trouble=trouble))

    async def shop(count: Count, ctx: Context[None]) -> None:
        await ctx.call("basket", Graph(Count, {buy: END}), count)

    return Graph(Count, {shop: END}).run(Count()).record


def test_paths_that_part_inside_a_child_are_not_the_same():
    usual, late = buying("none"), buying("timeout")
    text, picture = diff_text(usual, late), draw_diff(usual, late)
    assert text.endswith(
        "The paths part inside basket > order, which step 0 (shop) calls:\n"
        "  A  charge --paid--> ship --> END\n"
        "  B  charge --TimeoutError--> release --> END"
    )
    [marked] = [line for line in picture.dot.splitlines() if "the paths part here" in line]
    assert "<b>charge</b>" in marked
    assert "  B  (not called)" in diff_text(usual, buying(None))
    assert "the paths part here" in draw_diff(buying(None), usual).dot


def test_unnamed_sub_agents_have_a_box_each_with_their_tools():
    reader, finder = (
        Agent(ScriptedModel(lambda _: "Done."), tools=[one], display="off")
        for one in (agents.read_policy, agents.look_up)
    )

    async def ask(count: Count, ctx: Context[None]) -> None:
        await ctx.gather(reader.call(ctx, "reader", "Go"), finder.call(ctx, "finder", "Go"))

    graph = Graph(Count, {ask: END})
    picture = draw_traffic(graph.shape, [graph.run(Count()).record for _ in range(2)])
    labels = [line for line in picture.dot.splitlines() if "tools: " in line]
    assert [("reader" in a, "read_policy" in a, "look_up" in a) for a in labels] == [
        (True, True, False),
        (False, False, True),
    ]


def test_traffic_keeps_unnamed_agents_apart():
    code = (
        "from agentgraph import Agent\n"
        "from agentgraph.testing import ScriptedModel\n"
        "poet, critic = (Agent(ScriptedModel(lambda _: 'Hi.'), p, display='off') for p in 'AB')\n"
    )
    Path("pair.py").write_text(code)
    exec(code, made := {})
    with open_store("runs.db") as store:
        for name in ("poet", "critic", "critic"):
            made[name].store = store
            made[name].run("Go")
    command("run", "pair.py:critic", "Go")
    for name, count in (("poet", "1 run<"), ("critic", "3 runs<")):
        command("draw", f"pair.py:{name}", "runs.dot", "--runs")
        assert count in Path("runs.dot").read_text("utf-8")


@pytest.mark.parametrize("is_declared", [True, False])
def test_lists_and_pictures_go_by_what_a_state_declares_and_not_by_its_fields(is_declared):
    class Riddle(State):
        __summary__ = (
            Summary(("text",), "answer", "first", "max_iterations") if is_declared else None
        )
        text: str
        messages: list[int] = []
        first: int = 0
        max_iterations: int = 0
        answer: str | None = None

    def guess(riddle: Riddle) -> None:
        pass

    run = Graph(Riddle, {guess: END}).run(Riddle(text="Who am I?"))
    assert run.store.info(run.id).subject == ("Who am I?" if is_declared else "text: Who am I?")
    assert (" no answer " in run.store.load(run.id).draw().dot) == is_declared
