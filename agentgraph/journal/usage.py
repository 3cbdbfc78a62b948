"""Token counts, and what they cost."""

from dataclasses import astuple, dataclass, field
from decimal import Decimal
from functools import partial
from operator import eq, sub
from typing import Any, NamedTuple

UNKNOWN_MODEL = "unknown"
NOTHING = Decimal(0)


def stored_unless(default: object) -> dict[str, Any]:
    """Metadata for a field that stored runs lack. At its default it is in no JSON and no digest."""
    return {"exclude_if": partial(eq, default), "in_digest_unless": default}


@dataclass(frozen=True, slots=True)
class Usage:
    """Tokens used. Those read from a cache or written to one are part of the input.

    Thinking is part of the output, and the total is at least input plus output.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0
    cached_input_tokens: int = 0
    cache_write_tokens: int = field(default=0, metadata=stored_unless(0))

    def __post_init__(self) -> None:
        if self.total_tokens < self.input_tokens + self.output_tokens:
            object.__setattr__(self, "total_tokens", self.input_tokens + self.output_tokens)

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.total_tokens + other.total_tokens,
            self.cached_input_tokens + other.cached_input_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
        )

    def __sub__(self, other: "Usage") -> "Usage":
        return Usage(*map(sub, astuple(self), astuple(other)))


@dataclass(frozen=True, slots=True)
class Charge:
    """Which model used an effect's tokens, and their cost in US dollars at that time, if known."""

    model: str = UNKNOWN_MODEL
    cost: Decimal | None = None

    @classmethod
    def of(cls, outcome: object) -> "Charge | None":
        """The charge that a result or an error states beside its `usage`."""
        if isinstance(outcome, BaseException) and "usage" not in vars(outcome):
            return None  # one from the journal has lost it, and raises if it is read
        if not isinstance(getattr(outcome, "usage", None), Usage):
            return None
        model, cost = getattr(outcome, "model", None), getattr(outcome, "cost", None)
        return cls(
            model if model and isinstance(model, str) else UNKNOWN_MODEL,
            cost if isinstance(cost, Decimal) and cost.is_finite() else None,
        )


@dataclass(slots=True)
class Bill:
    """A run's tokens by model, and the sum of the costs that are `known`."""

    by_model: dict[str, Usage] = field(default_factory=dict)
    known: Decimal = NOTHING
    is_whole: bool = True

    @property
    def cost(self) -> Decimal | None:
        """The whole in US dollars, or None if any call's cost is not known."""
        return self.known if self.is_whole else None

    def add(self, usage: Usage, charge: Charge) -> None:
        """Count one call."""
        earlier = self.by_model.get(charge.model)
        self.by_model[charge.model] = earlier + usage if earlier else usage
        if charge.cost is None:
            self.is_whole = False
        else:
            self.known += charge.cost


class Spent(NamedTuple):
    """Tokens, and their cost in US dollars as far as prices are known."""

    tokens: int = 0
    cost: Decimal = NOTHING

    def plus(self, usage: Usage, charge: Charge) -> "Spent":
        """The same with one more call."""
        return Spent(self.tokens + usage.total_tokens, self.cost + (charge.cost or NOTHING))


def total_cost(*costs: Decimal | None) -> Decimal | None:
    """The sum, which is unknown if any part is."""
    known = [cost for cost in costs if cost is not None]
    return sum(known, NOTHING) if len(known) == len(costs) else None


def dollars(cost: Decimal | None) -> str:
    """A cost for people to read. A small one keeps two digits, so only nothing looks like nothing."""
    if cost is None:
        return "cost unknown"
    return f"${cost:,.{max(2, 1 - cost.adjusted()) if cost else 2}f}"
