"""Guardrails as ordinary nodes: one checks the question, and one the answer before anyone sees it."""

import re
from typing import Literal

from pydantic import BaseModel, Field

from agentgraph import END, Agent, Context, Graph, Guard, State, node
from agentgraph.agent import Update, ask_model
from agentgraph.models import AutoModel, Model

DEFAULT_INPUT = '{"question": "How do I clean a lamp shade?"}'
CARD_NUMBER = re.compile(r"(?:\d[ -]?){13,19}")

assistant = Agent("auto", "You advise on furniture and lamps, in two sentences.", name="assistant")


class Exchange(State):
    question: str = Field(min_length=1, max_length=10_000)
    draft: str = ""
    answer: str | None = None


class Topic(BaseModel):
    is_about_furniture_or_lamps: bool


async def check_question(exchange: Exchange, ctx: Context[Model]) -> Literal["fine", "off topic"]:
    prompt = f"Is this question about furniture or lamps?\n\n{exchange.question}"
    topic = await ask_model(ctx, "topic", ctx.deps, prompt, response_format=Topic, quiet=True)
    return "fine" if topic.is_about_furniture_or_lamps else "off topic"


@node(calls=[assistant])
async def draft(exchange: Exchange, ctx: Context[Model]) -> None:
    exchange.draft = await assistant.call(ctx, "draft", exchange.question, quiet=True)


def check_answer(exchange: Exchange) -> Literal["fine", "leak"]:
    return "leak" if CARD_NUMBER.search(exchange.draft) else "fine"


async def reply(exchange: Exchange, ctx: Context[Model]) -> None:
    exchange.answer = exchange.draft
    ctx.emit(Update("text", exchange.answer))


async def decline(exchange: Exchange, ctx: Context[Model]) -> None:
    exchange.draft, exchange.answer = "", "I cannot help with that."
    ctx.emit(Update("text", exchange.answer))


graph = Graph(
    Exchange,
    {
        check_question: {"fine": draft, "off topic": decline},
        draft: check_answer,
        check_answer: {"fine": reply, "leak": decline},
        reply: END,
        decline: END,
    },
    deps=Model,
    guards=[Guard(check_answer, "fine", protects=reply)],
    name="guardrail",
).bind(AutoModel())
