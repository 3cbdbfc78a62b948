"""`Fallback`: asking another model when one is down."""

import logging
from dataclasses import replace
from decimal import Decimal

from agentgraph.errors import ModelError
from agentgraph.journal.usage import Usage, total_cost
from agentgraph.models.base import Model, OnText, Reply, Request
from agentgraph.models.errors import NO_CREDIT
from agentgraph.models.prices import add_usage, attributed, name_of_model
from agentgraph.models.resolve import resolve_model

_log = logging.getLogger("agentgraph")
_NO_SERVICE = (402, 408, 409, 429)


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
        blanks: list[Reply] = []
        try:
            reply = await self._first_reply(request, on_text, blanks)
        except ModelError as error:
            if bill := _bill_of(blanks):
                add_usage(error, *bill)
            raise
        if bill := _bill_of(blanks):
            return replace(reply, usage=reply.usage + bill[0], cost=total_cost(reply.cost, bill[1]))
        return reply

    async def _first_reply(
        self, request: Request, on_text: OnText | None, blanks: list[Reply]
    ) -> Reply:
        """Ask each model in turn, and add the blank replies that are passed over to `blanks`."""
        has_spoken = False
        failures: list[str] = []

        def pass_on(text: str) -> None:
            nonlocal has_spoken
            has_spoken |= bool(text.strip())
            if on_text is not None:
                on_text(text)

        async def ask(model: Model) -> Reply:
            reply = await model.generate(request, on_text=None if on_text is None else pass_on)
            return attributed(reply, model)

        for number, model in enumerate(self.members, 1):
            try:
                reply = await ask(model)
                # The last model's blank reply is for the caller to ask about again.
                if reply.is_blank and number < len(self.members):
                    blanks.append(reply)
                    if (reply := await ask(model)).is_blank:
                        blanks.append(reply)
                        failures.append(f"{name_of_model(model)}: Its replies were blank.")
                        continue
            except ModelError as error:
                if has_spoken or not _is_outage(error):
                    raise
                last = error
                failures.append(f"{name_of_model(model)}: {error}")
            else:
                for failure in failures:
                    _log.warning("%s answered in place of %s", name_of_model(model), failure)
                return reply
        failed = ModelError(
            f"No model replied. {' '.join(failures)}",
            status=last.status,
            code=last.code,
            retryable=last.retryable,
        )
        vars(failed).update(vars(last))  # which model that was, and any tokens that it used
        raise failed


def _bill_of(blanks: list[Reply]) -> tuple[Usage, Decimal | None] | None:
    """The total tokens and the cost of `blanks`, which ceilings must count. None if they had none."""
    if not (paid := [blank for blank in blanks if blank.usage.total_tokens]):
        return None
    usage = Usage(total_tokens=sum(blank.usage.total_tokens for blank in paid))
    return usage, total_cost(*(blank.cost for blank in paid))


def _is_outage(error: ModelError) -> bool:
    """Whether the same request could be answered later, with no change on the caller's side."""
    status = error.status or 0
    is_broke = error.code == NO_CREDIT
    return error.retryable or is_broke or status in _NO_SERVICE or status >= 500
