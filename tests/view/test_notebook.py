"""A run in a real Jupyter notebook, on a real kernel."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx2
import pytest

from tests.servers import PATIENCE, eventually, free_ports
from tests.view.test_page import expect, expect_step

pytest.importorskip("notebook", reason="needs pip install notebook")


@pytest.fixture
def notebook(tmp_path):
    """The URL of a notebook whose one cell ends with a run."""
    source = "from tests.view.samples import react_run\nreact_run()"
    cell = {"cell_type": "code", "id": "a", "source": source, "metadata": {}, "outputs": []}
    content = {
        "cells": [cell | {"execution_count": None}],
        "metadata": {"kernelspec": {"name": "python3", "display_name": "Python"}},
        "nbformat": 4,
        "nbformat_minor": 5,
    }
    Path("look.ipynb").write_text(json.dumps(content))
    (port,), token = free_ports(1), os.urandom(8).hex()
    folders = {
        f"JUPYTER_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "DATA", "RUNTIME")
    }
    paths = {"PYTHONPATH": str(Path(__file__).parents[2]), "IPYTHONDIR": str(tmp_path / "ipython")}
    options = f"--no-browser --allow-root --ip 127.0.0.1 --port {port} --ServerApp.port_retries 0"
    offline = ["--LabApp.news_url=", "--LabApp.extension_manager=readonly"]
    command = [sys.executable, "-m", "notebook", *options.split(), *offline]
    environment = os.environ | folders | paths | {"JUPYTER_TOKEN": token}

    def is_up():
        try:
            return httpx2.get(f"http://127.0.0.1:{port}/api", trust_env=False).is_success
        except httpx2.TransportError:
            assert server.poll() is None
            return False

    with subprocess.Popen(command, env=environment) as server:
        try:
            eventually(is_up)
            yield f"http://127.0.0.1:{port}/notebooks/look.ipynb?token={token}"
        finally:
            server.terminate()
            server.wait(PATIENCE)


def test_the_viewer_works_in_a_cell(browser, notebook):
    from playwright.sync_api import TimeoutError as PlaywrightTimeout

    page = browser.new_page(viewport={"width": 1280, "height": 1000})
    page.goto(notebook)
    page.wait_for_selector(
        ".jp-Notebook-ExecutionIndicator[data-status=idle]", state="attached", timeout=90_000
    )

    def has_run():  # a key that is pressed while the kernel connects is lost
        page.locator(".jp-Cell .cm-content").first.click()
        page.keyboard.press("Control+Enter")
        with suppress(PlaywrightTimeout):
            return page.wait_for_selector(".jp-OutputArea iframe", timeout=15_000)

    eventually(has_run)
    frame = page.frame_locator(".jp-OutputArea iframe")
    frame.get_by_label("Next step").click(timeout=90_000)
    page.keyboard.press("ArrowRight")
    expect_step(frame, 2, "act")
    page.keyboard.press("2")
    frame.locator(".conversation .card a").last.click()
    expect(frame.locator("header.step a")).to_have_text("Step 6")
    assert page.url.endswith("look.ipynb")
    page.close()
