"""Small things that many tests share."""

from typing import Any

from tenacity import Retrying, stop_after_attempt

from agentgraph import END, Graph, State


class Box(State):
    value: Any = None
    count: int = 0
    items: list[Any] = []


def only(fn, state=Box, **options):
    """A graph of one node."""
    return Graph(state, {fn: END}, **options)


def tries(attempts, **options):
    return Retrying(stop=stop_after_attempt(attempts), **options)


def answer(graph, run, *answers, **options):
    """Resume with an answer for each of the first open questions."""
    ids = [question.id for question in run.questions]
    return graph.resume(run, dict(zip(ids, answers, strict=False)), **options)


class Outside:
    """A function for effects. It keeps its calls, and plays `outcomes` before echoing its argument."""

    def __init__(self, *outcomes):
        self.calls = []
        self.outcomes = list(outcomes)

    def __call__(self, value=None):
        self.calls.append(value)
        outcome = self.outcomes.pop(0) if self.outcomes else value
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome
