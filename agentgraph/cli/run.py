"""`agentgraph run`."""

import json
from typing import Annotated, Any

from typer import Argument, Option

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
    TemporalOption,
)
from agentgraph.cli.output import say, stdout_reserved
from agentgraph.cli.scheduling import client_for, follow, require_shared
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
    temporal: TemporalOption = None,
    key: Annotated[
        str | None,
        Option("--key", metavar="TEXT", help="With --temporal: the same key starts no second run."),
    ] = None,
    detach: Annotated[
        bool, Option("--detach", help="With --temporal: print the run's id, and do not wait.")
    ] = False,
    picture: DrawOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a graph or an agent, and draw the run."""
    presentation = Presentation(location, picture, as_json, temporal)
    if temporal is not None:
        require_shared(location)
    elif key is not None or detach:
        raise UsageError("--key and --detach are for runs on workers. Add --temporal ADDRESS.")
    with stdout_reserved(as_json):
        target = load_target(name, model)
    given = target.default_input if argument is None else read_text(argument)
    if isinstance(target.subject, Graph):
        given = _state(target.subject, "{}" if given is None else given)
    elif not (isinstance(given, str) and given.strip()):
        raise UsageError(f'An agent needs a query, as in: agentgraph run {name} "Hello"')
    with open_store(location) as store:
        if temporal is not None:
            client = client_for(store, temporal, model)
            id = client.submit(target.subject, given, key=key, **target.limit(max_steps))
            if not detach:
                follow(presentation, client, id, 0, target)
            say(json.dumps({"id": id}) if as_json else id)
            return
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
