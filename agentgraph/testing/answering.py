"""Answering a paused run's questions by key."""

from collections.abc import Iterator
from typing import Any

from agentgraph.api.run import Run
from agentgraph.journal.steps import Question
from agentgraph.runtime.world import UNANSWERED
from agentgraph.testing.given import GivenWorld


def given_answers(
    given: GivenWorld, run: Run[Any], questions: list[Question]
) -> Iterator[tuple[Question, Any]]:
    """Each of the run's `questions` that the test gave an answer for, with that answer."""
    for question in questions:
        answer = given.known_answer(run.record.tracks[question.scope], question)
        if answer is not UNANSWERED:
            yield question, answer


def answers_by_id(given: GivenWorld, run: Run[Any]) -> dict[str, Any]:
    """What to resume `run` with. It is empty if the run is not paused, or no answer was given."""
    return {question.id: answer for question, answer in given_answers(given, run, run.questions)}
