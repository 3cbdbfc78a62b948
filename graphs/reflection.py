"""Draft a text, then critique and revise it until the critic is content or the rounds run out."""

from typing import Literal

from pydantic import BaseModel, Field

from agentgraph import END, Context, Graph, State
from agentgraph.agent import ask_model
from agentgraph.models import AutoModel, Model

DEFAULT_INPUT = '{"task": "Explain to a child, in two sentences, why the sky is blue."}'
WRITER = "You are a careful writer. Reply with only the text that the task asks for."
CRITIC = (
    "You judge whether a text does its task. Give your critique in one sentence, "
    "then say whether the text is good enough."
)


class Review(BaseModel):
    critique: str  # first, so that the model reasons before it judges
    good_enough: bool


class Writing(State):
    task: str = Field(min_length=1)
    max_revisions: int = Field(default=2, ge=0, le=10)
    text: str = ""
    critiques: list[str] = []
    accepted: bool = False


async def draft(writing: Writing, ctx: Context[Model]) -> None:
    writing.text = await ask_model(ctx, "draft", ctx.deps, writing.task, system=WRITER)


async def critique(writing: Writing, ctx: Context[Model]) -> Literal["good", "weak", "limit"]:
    prompt = f"Task: {writing.task}\n\nText: {writing.text}"
    review = await ask_model(ctx, "review", ctx.deps, prompt, system=CRITIC, response_format=Review)
    writing.accepted = review.good_enough
    if writing.accepted:
        return "good"
    writing.critiques.append(review.critique)
    return "limit" if len(writing.critiques) > writing.max_revisions else "weak"


async def revise(writing: Writing, ctx: Context[Model]) -> None:
    # Every critique so far, or a revision may bring back a fault that an earlier one removed.
    faults = "\n".join(f"- {fault}" for fault in writing.critiques)
    prompt = f"Task: {writing.task}\n\nDraft: {writing.text}\n\nRewrite it to mend this:\n{faults}"
    writing.text = await ask_model(ctx, "revision", ctx.deps, prompt, system=WRITER)


graph = Graph(
    Writing,
    {
        draft: critique,
        critique: {"good": END, "weak": revise, "limit": END},
        revise: critique,
    },
    deps=Model,
    name="reflection",
).bind(AutoModel())
