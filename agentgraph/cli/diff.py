"""`agentgraph diff`."""

from typing import Annotated

from typer import Argument

from agentgraph.cli.options import DEFAULT_STORE, DrawOption, StoreOption
from agentgraph.cli.output import note, say
from agentgraph.cli.stores import existing_store
from agentgraph.view import diff_text, draw_diff


def diff(
    first: Annotated[str, Argument(metavar="A", help="A run's id, the start of it, or 'last'.")],
    second: Annotated[str, Argument(metavar="B", help="The run to compare it with.")],
    picture: DrawOption = None,
    location: StoreOption = DEFAULT_STORE,
) -> None:
    """Show where two runs part; with --draw, also in one picture."""
    with existing_store(location) as store:
        one, other = (store.load(store.find(name).id).record for name in (first, second))
    say(diff_text(one, other))
    if picture:
        draw_diff(one, other, picture)
        note(f"Picture: {picture}")
