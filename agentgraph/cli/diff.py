"""`agentgraph diff`."""

from typing import Annotated

from typer import Argument

from agentgraph.cli.options import DEFAULT_STORE, DrawOption, StoreOption
from agentgraph.cli.output import note, say
from agentgraph.cli.stores import existing_store
from agentgraph.view import diff_text, draw_diff


def diff(
    first: Annotated[str, Argument(metavar="A", help="A run, named as for show.")],
    second: Annotated[str, Argument(metavar="B", help="The run to compare it with.")],
    picture: DrawOption = None,
    location: StoreOption = DEFAULT_STORE,
) -> None:
    """Show where two runs part; with --draw, also in one picture."""
    with existing_store(location) as store:
        found = [store.find(name) for name in (first, second)]
        one, other = (store.load(info.id).record for info in found)
    standings = {info.id: info.standing for info in found}
    say(diff_text(one, other, standings=standings))
    if picture:
        draw_diff(one, other, picture, standings=standings)
        note(f"Picture: {picture}")
