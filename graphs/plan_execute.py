"""Plan a goal as tasks, check the plan, and run the tasks that wait for nothing side by side."""

from graphlib import CycleError, TopologicalSorter
from typing import Literal

from pydantic import BaseModel, Field

from agentgraph import END, Agent, Context, Graph, Guard, State, node
from agentgraph.agent import ask_model
from agentgraph.models import AutoModel, Model

DEFAULT_INPUT = '{"goal": "Name the capitals of France and Japan, and say which is larger."}'
MOST_TASKS = 6
MOST_PLANS = 3
AT_ONCE = 4
PLANNER = (
    "Split the goal into as few tasks as you can, numbered from 1. A task's needs are the numbers "
    "of the earlier tasks whose results it uses. A plan to compare the Nile with the Rhine:\n"
    '{"tasks": [{"number": 1, "instruction": "How long is the Nile?", "needs": []}, '
    '{"number": 2, "instruction": "How long is the Rhine?", "needs": []}, '
    '{"number": 3, "instruction": "Which river is longer?", "needs": [1, 2]}]}'
)

# Give it tools, and their approvals surface in the run of the whole plan.
worker = Agent("auto", "Do the one task that you are given. Reply in a sentence.", name="worker")


class Task(BaseModel):
    number: int
    instruction: str
    needs: list[int] = Field(max_length=MOST_TASKS)


class Plan(BaseModel):
    tasks: list[Task] = Field(min_length=1, max_length=MOST_TASKS)


class Project(State):
    goal: str = Field(min_length=1)
    tasks: list[Task] = []
    flaws: list[str] = []
    results: dict[int, str] = {}
    answer: str | None = None


async def plan(project: Project, ctx: Context[Model]) -> None:
    prompt = "\nAn earlier plan failed. ".join([f"Goal: {project.goal}", *project.flaws])
    made = await ask_model(ctx, "plan", ctx.deps, prompt, system=PLANNER, response_format=Plan)
    project.tasks, project.results = made.tasks, {}


def check(project: Project) -> Literal["sound", "flawed", "limit"]:
    if (flaw := _flaw_in(project.tasks)) is None:
        return "sound"
    project.flaws.append(flaw)
    return "flawed" if len(project.flaws) < MOST_PLANS else "limit"


def _flaw_in(tasks: list[Task]) -> str | None:
    needs = {task.number: task.needs for task in tasks}
    if len(needs) < len(tasks):
        return "Two tasks have the same number."
    for task in tasks:
        if unknown := set(task.needs) - needs.keys():
            return f"Task {task.number} needs task {min(unknown)}, which does not exist."
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        return f"Tasks wait in a circle: {' needs '.join(map(str, reversed(error.args[1])))}."
    return None


@node(calls=[worker])
async def execute(project: Project, ctx: Context[Model]) -> Literal["more", "done"]:
    results = project.results
    ready = [t for t in project.tasks if t.number not in results and results.keys() >= set(t.needs)]
    calls = (worker.call(ctx, f"task {task.number}", _brief(project, task)) for task in ready)
    for task, result in zip(ready, await ctx.gather(*calls, limit=AT_ONCE), strict=True):
        results[task.number] = result
    return "more" if len(results) < len(project.tasks) else "done"


def _brief(project: Project, task: Task) -> str:
    known = [f"Known: {project.results[number]}" for number in task.needs]
    return "\n".join([f"Background: {project.goal}", *known, f"Your task: {task.instruction}"])


async def conclude(project: Project, ctx: Context[Model]) -> None:
    found = "\n".join(f"- {t.instruction} {project.results[t.number]}" for t in project.tasks)
    prompt = f"Findings:\n{found}\n\nUse the findings to answer briefly: {project.goal}"
    project.answer = await ask_model(ctx, "answer", ctx.deps, prompt)


graph = Graph(
    Project,
    {
        plan: check,
        check: {"sound": execute, "flawed": plan, "limit": END},
        execute: {"more": check, "done": conclude},
        conclude: END,
    },
    deps=Model,
    # So not even a fork with edited tasks runs a plan that could never finish.
    guards=[Guard(check, "sound", protects=execute)],
    name="plan_execute",
).bind(AutoModel())
