"""`agentgraph run`."""

from typing import Annotated, Any

from typer import Argument

from agentgraph import Graph, open_store
from agentgraph.cli.advancing import Presentation
from agentgraph.cli.errors import UsageError
from agentgraph.cli.inputs import parse_json, read_text
from agentgraph.cli.options import (
    DEFAULT_STORE,
    DrawOption,
    JsonOption,
    MaxStepsOption,
    ModelOption,
    StoreOption,
    TargetArgument,
)
from agentgraph.cli.output import stdout_reserved
from agentgraph.targets import load_target

InputArgument = Annotated[
    str | None,
    Argument(
        metavar="INPUT",
        help="An agent's query or a graph's state as JSON; @FILE reads a file and - standard input. "
        "By default, the module's DEFAULT_INPUT.",
    ),
]


def run(
    name: TargetArgument,
    argument: InputArgument = None,
    max_steps: MaxStepsOption = None,
    model: ModelOption = None,
    location: StoreOption = DEFAULT_STORE,
    picture: DrawOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a graph or an agent, and draw the run."""
    presentation = Presentation(location, picture, as_json)
    with stdout_reserved(as_json):
        target = load_target(name, model)
    given = target.default_input if argument is None else read_text(argument)
    if isinstance(target.subject, Graph):
        given = _state(target.subject, "{}" if given is None else given)
    elif not (isinstance(given, str) and given.strip()):
        raise UsageError(f'An agent needs a query, as in: agentgraph run {name} "Hello"')
    with open_store(location) as store:
        presentation.advance(
            target,
            lambda listen: target.run(given, store=store, max_steps=max_steps, on_event=listen),
        )


def _state(graph: Graph[Any, Any], given: Any) -> Any:
    """The state that JSON text stands for. A `DEFAULT_INPUT` may also be a state or a dict."""
    if not isinstance(given, str):
        return given
    fields = ", ".join(graph.state_type.model_fields)
    advice = f"Give a JSON object with the fields of {graph.state_type.__name__} ({fields})"
    try:
        data = parse_json(given)
    except ValueError as error:
        raise UsageError(f"The input is not JSON: {error}. {advice}, or @FILE.") from None
    if not isinstance(data, dict):
        raise UsageError(f"The input is not a JSON object. {advice}.")
    return graph.plan.drafts.whole.decode(data)
