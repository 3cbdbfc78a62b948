"""What a tool's signature hides from the model, and how its arguments read to an approver."""

import json
import os
import subprocess
import sys
from typing import Annotated
from uuid import uuid4

from pydantic import AfterValidator, BaseModel, Field

from agentgraph import END, Graph, State, tool
from agentgraph.testing import call
from tests.agent.agents import agent_for, results

LABELLING = """
import sys
from pydantic import BaseModel, Field
from agentgraph import Agent, open_store, tool
from agentgraph.testing import ScriptedModel, call

class Issue(BaseModel):
    tags: set[str] = Field(alias="labels")

@tool(requires_approval="always")
def label(issues: list[Issue], teams: dict[str, frozenset[str]]):
    return len(issues[0].tags) + len(teams["a"])

names = list("abcdefgh")
script = ["ok"] if sys.argv[1:] else [call("label", issues=[{"labels": names}], teams={"a": names})]
with open_store("runs.db") as store:
    agent = Agent(ScriptedModel(script), tools=label, store=store, approver=None, display="off")
    if sys.argv[1:]:
        agent.resume(sys.argv[1], {sys.argv[2]: True})
        print(agent.messages[-2].text)
    else:
        run = agent.run("Go.")
        print(run.id, run.questions[0].id)
"""


def outcome(fn, **arguments):
    agent = agent_for([call(fn.__name__, **arguments), "done"], fn, approver=lambda *_: True)
    agent.run("Go.")
    return results(agent)[0]


def test_nested_sets_that_were_approved_run_in_another_process():
    def run(seed, *arguments):
        command = [sys.executable, "-c", LABELLING, *arguments]
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        return subprocess.check_output(command, env=environment, text=True).split()

    assert run("2", *run("1")) == ["16"]


def test_a_secret_in_any_default_stays_with_the_function():
    usual = {"Authorization": "Bearer in-the-code"}

    def fetch(page: int, api_key: str = "also-in-the-code", /, headers: dict = usual, token=""):
        return [page, api_key == "also-in-the-code", headers is usual]

    assert "in-the-code" not in str(tool(fetch).spec)
    assert json.loads(outcome(fetch, page=1)) == [1, True, True]


def test_a_model_of_the_parameters_knows_which_fields_were_sent():
    class Change(BaseModel):
        name: str | None = None
        phone: str | None = None
        city: str | None = None

    def update(change: Change):
        return change.model_dump(exclude_unset=True)

    changed = outcome(tool(update, parameters=Change), name="Ada", city=None)
    assert json.loads(changed) == {"name": "Ada", "city": None}


def test_a_secret_default_inside_a_field_stays_with_the_function():
    def send(api_key: str = Field("a-key-in-the-code", description="The key.")):
        return api_key == "a-key-in-the-code"

    shown = {"api_key": {"description": "The key.", "type": "string"}}
    assert (tool(send).spec.parameters["properties"], outcome(send)) == (shown, "true")


def test_a_field_with_an_alias_can_be_approved():
    class Booking(BaseModel):
        guest_name: str = Field(alias="guestName")
        reference: str = Field(default_factory=lambda: uuid4().hex)

    def book(booking: Booking):
        return booking.guest_name

    careful = tool(book, parameters=Booking, requires_approval="always")
    assert outcome(careful, guestName="Ada") == "Ada"


def test_a_graph_whose_field_has_an_alias_can_be_called():
    class Basket(State):
        item_prices: list[int] = Field(alias="itemPrices")
        total: int = 0

    def add_up(basket: Basket) -> None:
        basket.total = sum(basket.item_prices)

    till = tool(Graph(Basket, {add_up: END}), name="till")
    assert json.loads(outcome(till, itemPrices=[1, 2]))["total"] == 3


def test_a_check_that_raises_on_the_models_argument_is_an_error_for_the_model():
    def dial(country: Annotated[str, AfterValidator(lambda name: {"Norway": "47"}[name])]):
        return country

    assert "checking them raised KeyError: 'Narnia'" in outcome(dial, country="Narnia")


def test_a_price_is_a_multiple_of_a_cent():
    cents = tool(
        lambda price: price, name="pay", parameters={"properties": {"price": {"multipleOf": 0.01}}}
    )
    assert (outcome(cents, price=19.99), "not a multiple" in outcome(cents, price=19.995)) == (
        "19.99",
        True,
    )
