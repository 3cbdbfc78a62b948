import asyncio
import json

import pytest

from agentgraph import ModelError
from agentgraph.graphs import plan_execute
from agentgraph.graphs.plan_execute import Project, Task, check, conclude, execute, graph, plan
from agentgraph.testing import ScriptedModel, run_node


def tasks(*needs):
    return [Task(number=n, instruction=f"do {n}", needs=need) for n, need in enumerate(needs, 1)]


def planned(*needs):
    return json.dumps({"tasks": [task.model_dump() for task in tasks(*needs)]})


def work(request):
    return "did " + request.messages[-1].text.rpartition(" ")[2]


def test_the_planner_hears_what_was_wrong():
    model = ScriptedModel([planned([], [1])])
    result = run_node(plan, Project(goal="Go.", flaws=["A circle."]), deps=model)
    assert result.changes == {"tasks": tasks([], [1])}
    assert model.requests[0].messages[-1].text == "Goal: Go.\nAn earlier plan failed. A circle."


@pytest.mark.parametrize("size", [0, plan_execute.MOST_TASKS + 1])
def test_a_plan_of_no_tasks_or_too_many_goes_back(size):
    model = ScriptedModel([planned(*[[]] * size), planned([])])
    assert run_node(plan, Project(goal="Go."), deps=model).state.tasks == tasks([])


def test_a_task_may_need_a_later_one():
    assert run_node(check, Project(goal="Go.", tasks=tasks([2], []))).edge == "sound"


@pytest.mark.parametrize(
    ("given", "flaw"),
    [
        (tasks([1]), "Tasks wait in a circle: 1 needs 1."),
        (tasks([2], [3], [1]), "Tasks wait in a circle: 1 needs 2 needs 3 needs 1."),
        (tasks([], [7]), "Task 2 needs task 7, which does not exist."),
        (tasks([]) * 2, "Two tasks have the same number."),
    ],
)
def test_flaws(given, flaw):
    result = run_node(check, Project(goal="Go.", tasks=given))
    assert (result.edge, result.changes) == ("flawed", {"flaws": [flaw]})


def test_three_flawed_plans_end_the_run_with_no_work_done():
    run = graph.run(Project(goal="Go."), deps=ScriptedModel([planned([1])] * 3))
    assert (run.path, run.state.answer) == (["plan", "check"] * 3, None)


def test_a_task_waits_for_its_needs_and_sees_only_those():
    model = ScriptedModel(work)
    first = run_node(execute, Project(goal="Go.", tasks=tasks([], [], [2])), deps=model)
    assert (first.edge, first.state.results) == ("more", {1: "did 1", 2: "did 2"})
    second = run_node(execute, first.state, deps=model)
    assert (second.edge, second.state.results[3]) == ("done", "did 3")
    assert model.requests[2].messages[-1].text == "Background: Go.\nKnown: did 2\nYour task: do 3"


def test_independent_tasks_overlap_up_to_the_limit():
    active, peaks, full = [], [], asyncio.Event()

    async def slow(request):
        active.append(request)
        peaks.append(len(active))
        if len(active) == plan_execute.AT_ONCE:
            full.set()
        await asyncio.wait_for(full.wait(), 30)
        active.remove(request)
        return "done"

    run_node(execute, Project(goal="Go.", tasks=tasks(*[[]] * 6)), deps=ScriptedModel(slow))
    assert (len(peaks), max(peaks)) == (6, plan_execute.AT_ONCE)


def test_conclude():
    model = ScriptedModel(["Gone."])
    project = Project(goal="Go.", tasks=tasks([]), results={1: "did 1"})
    assert run_node(conclude, project, deps=model).changes == {"answer": "Gone."}
    assert "- do 1 did 1" in model.requests[0].messages[-1].text


def test_recovery_repeats_only_the_task_that_failed():
    with pytest.raises(ModelError) as failure:
        graph.run(Project(goal="Go."), deps=ScriptedModel([planned([], []), work, ModelError("")]))
    run = graph.recover(failure.value.run, deps=ScriptedModel([work, "Gone."]))
    assert (run.state.results, run.state.answer) == ({1: "did 1", 2: "did 2"}, "Gone.")


def test_a_fork_with_edited_tasks_is_checked_again():
    run = graph.run(Project(goal="Go."), deps=ScriptedModel([planned([]), work, "Gone."]))
    model = ScriptedModel([planned([]), work, "Again."])
    fork = graph.fork(run, at=run.path.index("execute"), changes={"tasks": tasks([1])}, deps=model)
    assert fork.path == ["check", "plan", "check", "execute", "conclude"]
