"""`agentgraph check-model`: does a live model do all that agents ask of it?"""

import asyncio
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from agentgraph import ModelError
from agentgraph.cli.errors import ExitCode
from agentgraph.cli.options import JsonOption
from agentgraph.cli.output import flattened, print_json, say
from agentgraph.journal.usage import Usage, dollars
from agentgraph.view.wording import counted

if TYPE_CHECKING:  # no other command should wait for these to load
    from agentgraph.cli.model_checks import Check
    from agentgraph.models import Model

_AT_ONCE = 4


def check_model(
    name: Annotated[str, Argument(metavar="MODEL", help="Such as anthropic:claude-haiku-4-5.")],
    thinking: Annotated[
        int | None,
        Option(
            min=0,
            metavar="TOKENS",
            help="Have Claude or Gemini think: on a budget, or 0 for freely.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Send a model about 20 small requests, which your account pays for, and say what works."""
    from agentgraph.cli.model_checks import Metered

    model = Metered(_model(name, thinking))
    results = asyncio.run(_run_all(model, shows=not as_json))
    failed = sum(result["outcome"] == "failed" for result in results)
    tokens, cost = sum(model.bill.by_model.values(), Usage()).total_tokens, model.bill.cost
    if as_json:
        spent = {"tokens": tokens, "cost": None if cost is None else str(cost)}
        print_json({"model": name, "checks": results, **spent})
    else:
        spent_in_words = f" {counted(tokens, 'token')}, {dollars(cost)}." if tokens else ""
        say(f"{failed} of {counted(len(results), 'check')} failed.{spent_in_words}")
    if failed:
        raise Exit(ExitCode.FAILED)


def _model(name: str, thinking: int | None) -> "Model":
    from agentgraph.models import Anthropic, Gemini, resolve_model

    model = resolve_model(name)
    if thinking is None:
        return model
    if not isinstance(model, Anthropic | Gemini):
        raise ModelError("--thinking is for anthropic:NAME and gemini:NAME. Leave it out.")
    return type(model)(model.name, thinking=thinking or True)


async def _run_all(model: "Model", shows: bool) -> list[dict[str, str]]:
    from agentgraph.cli.model_checks import CHECKS, NotOfferedError, WrongReplyError

    places = asyncio.Semaphore(_AT_ONCE)

    async def run(title: str, check: "Check") -> dict[str, str]:
        async with places:
            try:
                outcome, detail = "ok", await check(model) or ""
            except (ModelError, WrongReplyError, NotOfferedError) as error:
                is_absent = isinstance(error, NotOfferedError) or (
                    getattr(error, "code", None) == "unsupported_document"
                )
                outcome, detail = "absent" if is_absent else "failed", flattened(str(error))
        return {"check": title, "outcome": outcome, "detail": detail}

    def shown(result: dict[str, str]) -> dict[str, str]:
        if shows:
            say(
                f"{result['outcome']:<7}{result['check']}{result['detail'] and ': '}{result['detail']}"
            )
        return result

    first, *others = CHECKS.items()
    results = [shown(await run(*first))]
    if results[0]["outcome"] == "ok":  # with a wrong key or name, the rest would only say so again
        tasks = [asyncio.create_task(run(*other)) for other in others]
        results += [shown(await task) for task in tasks]
    return results
