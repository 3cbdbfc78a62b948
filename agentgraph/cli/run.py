"""`agentgraph run`."""

from functools import partial
from typing import Annotated, Any, Literal

from typer import Argument, Option

from agentgraph import Graph, open_store
from agentgraph.cli.advancing import Advancing, Outcome
from agentgraph.cli.errors import UsageError
from agentgraph.cli.inputs import parse_json, read_tags, read_text
from agentgraph.cli.options import (
    MaxStepsOption,
    MCPOption,
    TagsOption,
    TargetArgument,
    TemporalOption,
    ThreadOption,
)
from agentgraph.cli.output import print_json, say
from agentgraph.cli.scheduling import client_for, follow, require_shared
from agentgraph.targets.target import load_target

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
    temporal: TemporalOption = None,
    key: Annotated[
        str | None,
        Option("--key", metavar="TEXT", help="The same key starts no second run."),
    ] = None,
    detach: Annotated[
        bool, Option("--detach", help="Leave the run to workers, and print its id.")
    ] = False,
    tags: TagsOption = None,
    pause_before: Annotated[
        list[str] | None, Option(metavar="NODE", help="Pause before this node. Repeatable.")
    ] = None,
    thread: ThreadOption = None,
    if_busy: Annotated[
        Literal["queue", "refuse", "interrupt", "steer"] | None,
        Option(help="With --thread: what to do while another turn is running."),
    ] = None,
    mcp: MCPOption = None,
    *,
    options: Advancing,
) -> None:
    """Run a graph or an agent, and draw the run."""
    if mcp is not None and (detach or temporal is not None):
        raise UsageError(
            "A worker has only the tools in its code. Use MCPServers there, not --mcp."
        )
    if temporal is not None:
        require_shared(options.location)
    labels: dict[str, Any] = {
        "key": key,
        "tags": read_tags(tags),
        "pause_before": pause_before or (),
    }
    target = load_target(name, options.model).with_mcp(mcp)
    if thread is not None:
        if target.agent is None:
            raise UsageError(
                f"{target.name} is a graph, and only agents have threads. Use --tag or --key."
            )
        labels |= {"thread": thread, "if_busy": if_busy or "queue"}
    elif if_busy:
        raise UsageError("--if-busy is for a turn of a thread. Add --thread.")
    given = target.default_input if argument is None else read_text(argument)
    if isinstance(target.subject, Graph):
        given = _state(target.subject, "{}" if given is None else given)
    elif not (isinstance(given, str) and given.strip()):
        raise UsageError(f'An agent needs a query, as in: agentgraph run {name} "Hello"')
    with open_store(options.location) as store:
        if temporal is None and not detach:
            options.advance(
                target, partial(target.run, given, store=store, max_steps=max_steps, **labels)
            )
        client = client_for(store, temporal, options.model)
        id = client.submit(target.subject, given, **labels, **target.limit(max_steps))
        if temporal is None:
            target.sign(id, store)
        elif not detach:
            outcome = follow(client, id, 0, options.location)
            if target.agent and outcome.status == "done":  # only its code can parse its output
                outcome = Outcome(target.load(id, store=store))
            options.conclude(outcome, options.here, via=["--temporal", temporal])
    if options.as_json:
        print_json({"id": id})
    else:
        say(id)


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
