"""What an agent may send and spend, and the checks that hold it to its ceilings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple, Protocol

from agentgraph.errors import GraphError, TokenLimitError
from agentgraph.journal.usage import Spent, dollars
from agentgraph.models import Model
from agentgraph.models.prices import as_dollars, unpriced

CHARACTERS_PER_TOKEN = 4
Meter = Callable[[], Spent]
"""Gives what one graph of a run has spent so far, with its children."""


@dataclass(frozen=True)
class Limits:
    """What an agent may send and spend. `Agent` takes these as `limits=`.

    Attributes:
        context_tokens: The budget of one request. Older messages are left out to keep within it.
        summarize: Have the model summarize the messages that are left out.
        result_characters: A longer tool result is cut, with a marker.
        run_tokens: No model call begins once a run, with its sub-agents, has used this many.
        run_cost: Nor once it has cost this many US dollars. Each model's price must be known.
    """

    context_tokens: int | None = None
    summarize: bool = False
    result_characters: int = 100_000
    run_tokens: int | None = None
    run_cost: Decimal | float | None = None

    def __post_init__(self) -> None:
        for name in ("context_tokens", "result_characters", "run_tokens"):
            value = getattr(self, name)
            if not (type(value) is int and value > 0) and (
                value is not None or name == "result_characters"
            ):
                raise GraphError(f"Limits({name}={value!r}) must be a positive integer.")
        if self.run_cost is not None:
            if not (amount := as_dollars(self.run_cost)):
                raise GraphError(f"Limits(run_cost={self.run_cost!r}) must be a positive number.")
            object.__setattr__(self, "run_cost", amount)
        if self.summarize and not self.context_tokens:
            raise GraphError("Limits(summarize=True) needs a budget. Add context_tokens.")

    @property
    def longest_result(self) -> int:
        """The characters of one result: no more than a quarter of any budget."""
        quarter = self.context_tokens and self.context_tokens * CHARACTERS_PER_TOKEN // 4
        return min(self.result_characters, quarter or self.result_characters)


class Running(Protocol):
    """A run under way, as a `Context` or the engine's session shows it."""

    @property
    def run_id(self) -> str: ...
    async def invoke(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any: ...


class Ceiling(NamedTuple):
    """The `limits` of an `agent`, on what its own graph spends."""

    agent: str
    limits: Limits
    meter: Meter

    def excess(self) -> str | None:
        """The error to give if it has been reached."""
        tokens, cost = self.limits.run_tokens, self.limits.run_cost
        used, paid = self.meter()
        if tokens and used >= tokens:
            return f"{self.agent} has used {used} tokens, and its ceiling is run_tokens={tokens}."
        if cost and paid >= cost:
            return f"{self.agent} has cost {dollars(paid)}, and its ceiling is run_cost={cost}."
        return None


def price_problem(limits: Limits, model: Model) -> str | None:
    """The error to give if there is a `run_cost` and this model's price is not known."""
    if limits.run_cost is None or (name := unpriced(model)) is None:
        return None
    return (
        f"Limits(run_cost=) needs the price of {name}, which is not known. "
        "Give the model price=Price(input=..., output=...), or use run_tokens."
    )


def check_spending(ceilings: Sequence[Ceiling], model: Model) -> None:
    """Raise unless another call of `model` may begin. The outermost ceiling comes first."""
    for ceiling in ceilings:
        if excess := ceiling.excess():
            raise TokenLimitError(f"{excess} Raise that, then recover the run.")
        if problem := price_problem(ceiling.limits, model):
            raise TokenLimitError(problem)
