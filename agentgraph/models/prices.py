"""What a model's tokens cost: a price of the user's, or the one that `genai-prices` lists."""

import re
from dataclasses import dataclass, fields, replace
from decimal import Decimal, InvalidOperation
from typing import Self

from agentgraph.engine.nesting import inside
from agentgraph.errors import ModelError
from agentgraph.journal.usage import NOTHING, UNKNOWN_MODEL, Charge, Usage, total_cost
from agentgraph.models.base import Model, Reply

Dollars = Decimal | float | str
_MILLION = 10**6
_MAKERS = ("openai", "anthropic", "google")
_OPEN_WEIGHTS = re.compile("gpt-oss|gemma", re.I)


def as_dollars(value: object) -> Decimal | None:
    """`value` as it was written, if it is an amount of money."""
    try:
        amount = Decimal(str(value))
    except InvalidOperation:
        return None
    return amount if amount.is_finite() and amount >= 0 else None


@dataclass(frozen=True)
class Price:
    """US dollars for a million tokens. Reading and writing a cache cost as `input` unless given."""

    input: Dollars
    output: Dollars
    cached_input: Dollars | None = None
    cache_write: Dollars | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if as_dollars(value) is None and not (value is None and field.default is None):
                raise ModelError(f"Price({field.name}={value!r}) must be a number from 0 up.")

    def cost(self, usage: Usage, written_for_an_hour: int = 0) -> Decimal:
        """What `usage` costs."""
        read, written = usage.cached_input_tokens, usage.cache_write_tokens
        parts = (
            (max(usage.input_tokens - read - written, 0), self.input),
            (usage.output_tokens, self.output),
            (read, self.cached_input),
            (written, self.cache_write),
        )
        each = (n * Decimal(str(self.input if rate is None else rate)) for n, rate in parts)
        return sum(each, Decimal(0)) / _MILLION


@dataclass(frozen=True)
class ListedPrice:
    """A provider's price for a model. It may depend on the request's size and on the date."""

    provider: str
    model: str

    def cost(self, usage: Usage, written_for_an_hour: int = 0) -> Decimal | None:
        """What one request's `usage` costs now. None if its counts contradict each other."""
        import genai_prices

        try:
            counts = genai_prices.Usage(
                input_tokens=usage.input_tokens,
                output_tokens=usage.output_tokens,
                cache_read_tokens=usage.cached_input_tokens or None,
                cache_write_tokens=usage.cache_write_tokens or None,
                cache_write_1h_tokens=written_for_an_hour or None,
            )
            found = genai_prices.calc_price(counts, self.model, provider_id=self.provider)
        except (ValueError, LookupError):
            return None
        return found.total_price


Pricing = Price | ListedPrice


def listed_price(name: str, url: str) -> ListedPrice | None:
    """The price of the model `name` on the server at `url`, if one is listed."""
    import genai_prices

    # Google lists a model by its path, and Bedrock has the same prices at two hosts.
    name = re.sub("^(projects/.+/)?(publishers/[^/]+/)?models/", "", name)
    url = re.sub(
        r"(?<=//)bedrock-mantle(\.[\w-]+)\.api\.aws", r"bedrock-runtime\1.amazonaws.com", url
    )
    sample = genai_prices.Usage(input_tokens=1, output_tokens=1)
    for server in (url, None):
        try:
            found = genai_prices.calc_price(sample, name, provider_api_url=server)
        except LookupError:
            continue
        # An unknown server that has a closed model is a way to its maker. Anyone can run the rest.
        if server or (found.provider.id in _MAKERS and not _OPEN_WEIGHTS.search(name)):
            # The list also has entries with no prices in them.
            is_priced = found.total_price or name.endswith(":free")
            return ListedPrice(found.provider.id, name) if is_priced else None
    return None


def checked_price(price: object) -> Price | None:
    """`price`, if it is a `Price` or None."""
    if price is None or isinstance(price, Price):
        return price
    raise ModelError(
        f"price is {price!r}. Give Price(input=..., output=...), for a million tokens."
    )


def name_of_model(model: Model) -> str:
    """Its `name`, or that of its class."""
    name = getattr(model, "name", None)
    return name if name and isinstance(name, str) else type(model).__name__


def unpriced(model: Model) -> str | None:
    """The name of `model`, or of one of its `members`, if its price is not known. Else None."""
    if isinstance(members := getattr(model, "members", None), tuple):
        return next(filter(None, map(unpriced, members)), None)
    return None if isinstance(getattr(model, "price", None), Pricing) else name_of_model(model)


def report_usage(reply: Reply) -> Reply:
    """Add the tokens and cost of `reply` to the run that the caller is inside, if any. Gives it back."""
    if place := inside.get():
        place.count(reply.usage, Charge(reply.model or UNKNOWN_MODEL, reply.cost))
    return reply


def attributed(reply: Reply, model: Model) -> Reply:
    """`reply` with any missing model name and cost filled in from the `model` that gave it."""
    price, cost = getattr(model, "price", None), reply.cost
    if cost is None and reply.usage.total_tokens and isinstance(price, Pricing):
        cost = price.cost(reply.usage)
    elif reply.model:
        return reply
    return replace(reply, model=reply.model or name_of_model(model), cost=cost)


class Tally:
    """The tokens and cost of the replies on the way to a last one, which ceilings must count too.

    They go onto that reply, or onto a `ModelError` that ends the `with` block.
    """

    def __init__(self) -> None:
        self._parts: list[tuple[Usage, Decimal | None]] = []

    def add(self, usage: Usage, cost: Decimal | None) -> None:
        """Count a reply that is not the last."""
        self._parts.append((usage, cost))

    def onto(self, reply: Reply) -> Reply:
        """`reply` with the tokens and cost of those before it added."""
        if not self._parts:
            return reply
        usage, cost = self._plus(reply.usage, reply.cost)
        return replace(reply, usage=usage, cost=cost)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._parts and isinstance(error, ModelError):
            usage, cost = self._plus(*usage_before(error))
            vars(error).update(usage=usage, cost=cost)

    def _plus(self, usage: Usage, cost: Decimal | None) -> tuple[Usage, Decimal | None]:
        usages, costs = zip(*self._parts, strict=True)
        return sum(usages, usage), total_cost(cost, *costs)


def usage_before(error: ModelError) -> tuple[Usage, Decimal | None]:
    """The tokens and cost of the replies that came before `error`."""
    carried = vars(error)
    return (carried["usage"], carried.get("cost")) if "usage" in carried else (Usage(), NOTHING)
