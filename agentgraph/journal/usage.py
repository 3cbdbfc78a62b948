"""Token counts."""

from dataclasses import astuple, dataclass
from operator import sub


@dataclass(frozen=True, slots=True)
class Usage:
    """Tokens used. Cached tokens are part of the input; the total is at least input plus output."""

    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0
    cached_input_tokens: int = 0

    def __post_init__(self) -> None:
        if self.total_tokens < self.input_tokens + self.output_tokens:
            object.__setattr__(self, "total_tokens", self.input_tokens + self.output_tokens)

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.total_tokens + other.total_tokens,
            self.cached_input_tokens + other.cached_input_tokens,
        )

    def __sub__(self, other: "Usage") -> "Usage":
        return Usage(*map(sub, astuple(self), astuple(other)))
