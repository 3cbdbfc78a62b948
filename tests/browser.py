"""Headless browsers, for the tests of the viewer and for the screenshots in the docs."""

import shutil
from contextlib import contextmanager

import pytest

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-gpu",
    "--no-first-run",
]


@contextmanager
def chromium():
    playwright = pytest.importorskip("playwright.sync_api", reason='needs pip install ".[test]"')
    path = next(filter(None, map(shutil.which, _NAMES)), None)
    if path is None:
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=_OFFLINE)


@contextmanager
def firefox():
    """Selenium's driver, since Playwright can drive only its own build of Firefox."""
    webdriver = pytest.importorskip("selenium.webdriver", reason='needs pip install ".[test]"')
    program, driver = (
        shutil.which("firefox") or shutil.which("firefox-esr"),
        shutil.which("geckodriver"),
    )
    if not (program and driver):
        pytest.skip("needs firefox and geckodriver on PATH")
    options = webdriver.FirefoxOptions()
    options.binary_location = program
    options.add_argument("--headless")
    options.set_preference("network.dns.disabled", True)  # so it reaches no host by name
    with webdriver.Firefox(options, webdriver.FirefoxService(driver)) as launched:
        launched.set_window_size(1280, 900)
        launched.implicitly_wait(30)
        yield launched


# Not for the session: Playwright keeps an event loop running, which other tests would find.
@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    """A page that fails its test on any script error or breach of its content policy."""
    problems = []
    context = browser.new_context(viewport={"width": 1280, "height": 800})
    page = context.new_page()
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("console", lambda line: "Content Security" in line.text and problems.append(line.text))
    yield page
    context.close()
    assert problems == []
