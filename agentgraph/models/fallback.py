"""`Fallback`: asking another model when one is down."""

import logging
from decimal import Decimal

from agentgraph.errors import ModelError
from agentgraph.journal.usage import Usage
from agentgraph.models.base import Model, OnText, Reply, Request
from agentgraph.models.errors import NO_CREDIT
from agentgraph.models.prices import Tally, attributed, name_of_model, usage_before
from agentgraph.models.resolve import resolve_model

_log = logging.getLogger("agentgraph")
_NO_SERVICE = (402, 408, 409, 429)
_BLANKS = 2  # that a model may give before the next is asked


class Fallback:
    """Asks each model in turn until one replies. Each request begins again with the first.

    It goes on after an outage, a rate limit or an empty account, once that model's retries are
    spent, and after two blank replies. Any other error is raised, as is one that comes after some
    text has been streamed.
    """

    def __init__(self, first: str | Model, *others: str | Model) -> None:
        self.members = tuple(map(resolve_model, (first, *others)))

    @property
    def wants_example(self) -> bool:
        """Whether its first model needs `ReActAgent`'s worked example."""
        return getattr(self.members[0], "wants_example", False)

    @property
    def tokens_added_for_tools(self) -> int:
        """The most that one of their servers adds to a request that has tools."""
        return max(getattr(model, "tokens_added_for_tools", 0) for model in self.members)

    @property
    def name(self) -> str:
        """The names of its models."""
        return ", ".join(map(name_of_model, self.members))

    @property
    def host(self) -> str:
        """The hosts that its requests may go to."""
        return ", ".join(filter(None, (getattr(model, "host", "") for model in self.members)))

    def __repr__(self) -> str:
        return f"Fallback({', '.join(map(repr, self.members))})"

    async def generate(self, request: Request, on_text: OnText | None = None) -> Reply:
        """The first reply, whose `model` says who gave it. With `on_text`, stream its text."""
        with Tally() as tally:
            return tally.onto(await self._first_reply(request, on_text, tally))

    async def _first_reply(self, request: Request, on_text: OnText | None, tally: Tally) -> Reply:
        """Ask each model in turn, and add to `tally` what those that are passed over have spent."""
        has_spoken = False
        failures: list[str] = []

        def pass_on(text: str) -> None:
            nonlocal has_spoken
            has_spoken |= bool(text.strip())
            if on_text is not None:
                on_text(text)

        def count(usage: Usage, cost: Decimal | None) -> None:
            # Only as a total, since an agent takes the input's count for the size of its history.
            if usage.total_tokens:
                tally.add(Usage(total_tokens=usage.total_tokens), cost)

        listener = None if on_text is None else pass_on
        for number, model in enumerate(self.members, 1):
            name, is_last = name_of_model(model), number == len(self.members)
            try:
                for _ in range(_BLANKS):
                    reply = attributed(await model.generate(request, on_text=listener), model)
                    # The last model's blank reply is for the caller to ask about again.
                    if is_last or not reply.is_blank:
                        for failure in failures:
                            _log.warning("%s answered in place of %s", name, failure)
                        return reply
                    count(reply.usage, reply.cost)
                failures.append(f"{name}: Its replies were blank.")
            except ModelError as error:
                if has_spoken or not _is_outage(error):
                    raise
                if not is_last:
                    count(*usage_before(error))
                last = error
                failures.append(f"{name}: {error}")
        failed = ModelError(
            f"No model replied. {' '.join(failures)}",
            status=last.status,
            code=last.code,
            retryable=last.retryable,
        )
        vars(failed).update(vars(last))  # which model that was, and any tokens that it used
        raise failed


def _is_outage(error: ModelError) -> bool:
    """Whether the same request could be answered later, with no change on the caller's side."""
    status = error.status or 0
    is_broke = error.code == NO_CREDIT
    return error.retryable or is_broke or status in _NO_SERVICE or status >= 500
