"""The main ways through the viewer and the inbox, in a second browser."""

import json
from pathlib import Path

import pytest

from tests.browser import firefox
from tests.servers import eventually
from tests.view import agents


@pytest.fixture(scope="module")
def driver():
    with firefox() as launched:
        yield launched


def find(driver, selector):
    return driver.find_element("css selector", selector)


def click(driver, text):
    live = f"//*[self::button or self::summary][.='{text}'][not(@aria-disabled)]"
    driver.find_element("xpath", live).click()


def wait_for(driver, selector, text):
    look = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent).join()"
    eventually(lambda: text in driver.execute_script(look, selector), 30)


def test_a_saved_page_by_keyboard(driver):
    agents.deep_failure().draw(path := Path("run.html").resolve())
    driver.get(path.as_uri())
    wait_for(driver, ".frames", "return float(text)")
    assert find(driver, ".node.current").text.startswith("price")
    find(driver, "body").send_keys("3")
    wait_for(driver, ".lane[aria-selected=true]", "failed")
    find(driver, "body").send_keys("1/N/A")
    wait_for(driver, ".matches mark", "n/a")
    light = find(driver, "body").value_of_css_property("background-color")
    click(driver, "Theme")
    assert find(driver, "body").value_of_css_property("background-color") != light


def test_an_approval_is_edited_and_the_conversation_follows(driver, url, store):
    run = agents.complaint(agents.support(store))
    driver.get(f"{url}#/runs/{run.id}?view=conversation")
    wait_for(driver, ".conversation .badge", "awaits approval")
    click(driver, "Change the arguments")
    find(driver, "[aria-label=order]").send_keys("0" * 18)
    click(driver, "Approve as changed")
    wait_for(driver, ".outcome", "Approved as changed. The run is done.")
    wait_for(driver, ".conversation", "Refunded 240.00.")
    assert (
        json.loads(store.load(run.id).state["answer"].partition("to: ")[2])["order"] == 17 * 10**18
    )
