"""`agentgraph send` and `wait`."""

from contextlib import suppress
from functools import partial
from typing import Annotated, Any

from typer import Argument, Option

from agentgraph import Store
from agentgraph.cli.advancing import Outcome
from agentgraph.cli.continuing import Continuing, Requesting
from agentgraph.cli.errors import UsageError
from agentgraph.cli.inputs import parse_json, read_text
from agentgraph.cli.options import RunArgument
from agentgraph.cli.output import note
from agentgraph.cli.questions import read_answer
from agentgraph.cli.scheduling import client_for
from agentgraph.cli.stores import require_whole_id, run_to_change
from agentgraph.journal.events import Listener
from agentgraph.journal.steps import Question
from agentgraph.targets.target import Target


def send(
    run: RunArgument,
    name: Annotated[str, Argument(metavar="EVENT", help="The event's name.")],
    text: Annotated[
        str,
        Argument(
            metavar="VALUE", help="JSON or plain text; @FILE reads a file and - standard input."
        ),
    ],
    key: Annotated[
        str | None,
        Option("--idempotency-key", metavar="TEXT", help="A repeat with this key is dropped."),
    ] = None,
    *,
    options: Requesting,
) -> None:
    """Send an event to a run, and go on with the run if it waits for it."""
    with run_to_change(options.location, run) as (store, info):
        require_whole_id(run, info)  # events come from programs, which go by keys
        awaiting = [question for question in store.load(info.id).waits if question.event == name]
        value = _value(read_text(text), awaiting)
        options.request(
            store,
            info,
            partial(Target.send, name=name, value=value, idempotency_key=key),
            lambda client: client.send(info.id, name, value, idempotency_key=key),
            "event",
        )


def _value(text: str, awaiting: list[Question]) -> Any:
    if awaiting:
        return read_answer(awaiting[0], text)
    try:
        return parse_json(text)
    except ValueError as error:
        if text.lstrip().startswith(("{", "[")):
            raise UsageError(f"The event is not JSON: {error}. Mind the shell's quotes.") from None
        return text


def wait(
    run: RunArgument,
    timeout: Annotated[
        float | None, Option(min=0, metavar="SECONDS", help="Give up after this long.")
    ] = None,
    *,
    options: Continuing,
) -> None:
    """Wake a run as its timers and events come, until it is done or needs a person."""

    def wait_or_give_up(target: Target, id: str, *, store: Store, on_event: Listener) -> Any:
        try:
            return target.wait(id, timeout=timeout, store=store, on_event=on_event)
        except TimeoutError as error:
            if hasattr(error, "run"):  # a node's own
                raise
            return target.load(id, store=store)

    with run_to_change(options.location, run) as (store, info):
        if info.scheduled and options.code is None:  # only its workers may wake it
            client = client_for(store, None, options.model)
            note(f"Run {info.id} is with the workers.")
            with suppress(TimeoutError):
                client.wait(info.id, timeout=timeout)
            options.conclude(Outcome(client.load(info.id)), options.here, via=["--detach"])
        options.go_on(store, info, wait_or_give_up)
