"""A child's recording is read in today's terms, as the run's own is."""

import pytest
from pydantic import BaseModel, create_model

from agentgraph import END, Graph, Migration, ReplayError, State, node
from tests.kit import Box, only


def parent(fields, name="pack", street="Elm", **options):
    address = create_model("Address", __base__=BaseModel, street=str, **fields)
    parcel = create_model("Parcel", __base__=State, to=address, stops=(list[address], []))

    def pack(state):
        state.stops.append(state.to)

    child = Graph(parcel, {node(pack, name=name): END}, **options)

    async def ship(box, ctx):
        box.count = len((await ctx.call("c", child, parcel(to=address(street=street)))).stops)

    return only(ship)


def test_a_new_nested_field_with_a_default_is_no_change():
    assert parent({"floor": (int, 0)}).replay(parent({}).run(Box())).state.count == 1


def test_a_changed_input_still_is():
    with pytest.raises(ReplayError, match=r'(?s)pack was given another state.*\+ +"street": "Oak"'):
        parent({"floor": (int, 0)}, street="Oak").replay(parent({}).run(Box()))


def test_a_removed_field_is_named():
    with pytest.raises(ReplayError, match=r"(?s)child 'c'.*cannot use the recorded state.*floor"):
        parent({}).replay(parent({"floor": (int, 0)}).run(Box()))


def test_its_migrations_apply():
    today = parent({}, "wrap", migrations=[Migration(nodes={"pack": "wrap"})])
    assert today.replay(parent({}).run(Box())).state.count == 1
