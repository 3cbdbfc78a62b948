"""The table of commands, and what surrounds each of them."""

import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from inspect import Parameter, signature
from typing import Annotated, Any, NoReturn

import typer
from typer import Option
from typer.core import TyperGroup

from agentgraph import AgentGraphError
from agentgraph.cli import actions, backtest, checks, run, servers, store
from agentgraph.cli.output import ExitCode, diversion, report, wants_traceback, warn


def _with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take shared options as one dataclass, in a parameter named `options`.

    Typer sees the dataclass's fields as parameters of the function that this returns.
    """
    own = dict(signature(command).parameters)
    if "options" not in own:
        return command
    options = own.pop("options").annotation
    shared = signature(options).parameters

    def gathered(**given: Any) -> None:
        command(options=options(**{name: given.pop(name) for name in shared}), **given)

    parameters = [p.replace(kind=Parameter.KEYWORD_ONLY) for p in {**own, **shared}.values()]
    vars(gathered)["__signature__"] = signature(command).replace(parameters=parameters)
    gathered.__doc__ = command.__doc__
    return gathered


def _note_traceback(given: bool) -> None:
    if given:
        wants_traceback.set(True)


def common_options(
    _: Annotated[
        bool,
        Option(
            "--traceback",
            callback=_note_traceback,
            expose_value=False,
            help="Show the traceback of an error.",
        ),
    ] = False,
) -> None:
    """The options that every command takes, before or after its name."""
    from agentgraph.models.settings import read_dotenv

    # Reading it marks its keys as secrets. A command that needs the file reports a bad one.
    with suppress(AgentGraphError):
        read_dotenv()


class Commands(TyperGroup):
    """Hands the common options to every command, and ends each mistake with one line."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for command in self.commands.values():
            command.params += self.params

    def main(self, args: Any = None, *more: Any, **options: Any) -> NoReturn:
        args = (sys.argv[1:] if args is None else args) or ["--help"]
        wants_traceback.set(False)
        with diversion, warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: warn(str(message))
            try:
                code = super().main(args, *more, **{**options, "standalone_mode": False})
            except Exception as error:
                report(error)
                code = ExitCode.REFUSED
        sys.exit(int(code or ExitCode.DONE))


app = typer.Typer(
    cls=Commands,
    callback=common_options,
    help="Run graphs and agents, and work with their stored runs. Start with: agentgraph run quadratic",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_COMMANDS: dict[str, Callable[..., None]] = {
    "run": run.run,
    "chat": run.chat,
    "runs": store.runs,
    "show": store.show,
    "draw": store.draw,
    "diff": store.diff,
    "ui": servers.ui,
    "serve": servers.serve,
    "worker": servers.worker,
    "approve": actions.approve,
    "deny": actions.deny,
    "answer": actions.answer,
    "send": actions.send,
    "wait": actions.wait,
    "recover": actions.recover,
    "fork": actions.fork,
    "replay": checks.replay,
    "backtest": backtest.backtest,
    "cancel": actions.cancel,
    "delete": store.delete,
    "prune": store.prune,
    "erase": store.erase,
    "check": checks.check,
    "check-model": checks.check_model,
    "import": store.import_run,
    "export": store.export,
}
for name, command in _COMMANDS.items():
    app.command(name)(_with_shared_options(command))
