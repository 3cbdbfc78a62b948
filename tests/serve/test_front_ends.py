"""The official clients from npm, and the manual's page in a browser."""

import base64
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2

from agentgraph import open_store
from tests.browser import browser, page  # noqa: F401
from tests.serve.serving import User, need_npm, serving
from tests.serve.shop import lines, shop
from tests.serve.test_chat import PNG, begun, body, both, history
from tests.servers import PATIENCE, eventually, free_ports

ROOT = Path(__file__).parents[2]


@both
def test_an_official_client_does_it_all(protocol):
    need_npm("@ag-ui/client", "ai", "@ai-sdk/react")
    actions = [
        "a",
        "regenerate",
        "cut",
        "pay 1",
        "regenerate",
        "no",
        "zoom 2",
        "pay 3 refund 4",
        "yes",
    ]
    with serving(shop(show_tools=["pay"], trust_client=True)) as site:
        script, url = Path(__file__).with_name("clients.cjs"), f"{site.url}/shop/{protocol}"
        said = subprocess.check_output(["node", script, protocol, url, *actions], timeout=PATIENCE)
    screens = list(map(json.loads, said.splitlines()))
    assert screens[3][4:] == ["pay 1", "pay", "Paid 1.", "So: Paid 1."]
    assert screens[-1] == [
        *("a", "Reply 2 to a", "cut", "I cannot."),
        *("pay 1", "pay", "No result.", "So: The user denied this call."),
        *("zoom 2", "zoom", "Zoomed.", "So: Zoomed."),
        *("pay 3 refund 4", "refund", "Paid 4.", "pay", "Paid 3.", "So: Paid 4."),
    ]
    assert lines("paid") == ["1", "3", "4"]


@contextmanager
def server(port):
    """Plain uvicorn, in a process of its own."""
    command = [sys.executable, "-m", "uvicorn", "--factory", "tests.serve.shop:app"]
    command += ["--port", str(port), "--log-level", "warning"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}

    def is_up():
        with suppress(httpx2.TransportError):
            return httpx2.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success

    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            eventually(is_up)
            yield process
        finally:
            process.kill()


def test_sigterm_ends_streams_cleanly_and_cancels_no_turn():
    with server(port := free_ports(1)[0]) as process:
        ada = User(f"http://127.0.0.1:{port}", "ada")
        with begun(ada, "ai-sdk", body("ai-sdk", "1: slow pay 5")) as rest:
            events = ada.events(ada.http.get("/shop/threads/t").json()["messages"][0]["run"])
            next(events)
            process.send_signal(signal.SIGTERM)
            assert ("restarting" in "".join(rest), list(events)) == (True, [])
        Path("go").touch()
        assert process.communicate(timeout=PATIENCE)[1] == ""
    with server(port):
        eventually(lambda: history(ada)[-1] == "So: Paid 5.")
    assert lines("paid") == ["5"]


def test_the_manuals_page(page):  # noqa: F811
    need_npm("ai", "@ai-sdk/react", "react-dom", "esbuild")
    from playwright.sync_api import expect

    [source] = re.findall(r"```jsx\n(.*?)```", (ROOT / "docs/chat.md").read_text(), re.DOTALL)
    options = "--bundle --format=esm --loader=jsx --jsx=automatic --outfile=page/chat.js"
    subprocess.run(["esbuild", *options.split()], input=source, text=True, check=True)
    Path("page/index.html").write_text(
        '<div id="root"></div><script type="module" src="chat.js"></script>'
    )
    Path("dot.png").write_bytes(base64.b64decode(PNG.partition(",")[2]))
    Path("bill.pdf").write_bytes(b"%PDF-1.4")

    def press(name):
        page.get_by_role("button", name=name).last.click()

    def shows(text, is_done=True):
        expect(page.locator(".assistant").last).to_contain_text(text, timeout=PATIENCE * 1000)
        page.get_by_role("button", name="Regenerate" if is_done else "Stop").wait_for()

    def send(text):
        page.fill("[name=text]", text)
        press("Send")

    with server(port := free_ports(1)[0]) as process, open_store("runs.db") as store:
        page.goto(f"http://127.0.0.1:{port}/page/")
        send("hello")
        shows("Reply 1 to hello")
        press("Regenerate")
        shows("Reply 2 to hello")
        page.once("dialog", lambda dialog: dialog.accept("fail"))
        press("Edit")
        press("Retry")
        shows("Reply 2 to fail")
        page.set_input_files("[name=files]", ["dot.png", "bill.pdf"])
        send("look")
        shows("look and 2 files")
        page.once("dialog", lambda dialog: dialog.accept("see"))
        press("Edit")
        shows("see and 2 files")
        send("cut")
        shows("I cannot.")
        send("refund 1")
        press("Deny")
        shows("denied this call")
        send("refund 2")
        shows("Approve this call")
        page.reload()
        press("Approve")
        shows("So: Paid 2.")
        press("Regenerate")
        shows("already called refund")
        send("never mind")
        shows("to never mind")
        expect(page.get_by_role("button", name="Approve")).to_have_count(0)
        expect(page.locator(".assistant").nth(-2)).to_contain_text("Withdrawn")
        for leave in (lambda: press("Stop"), page.reload):
            send("slow pay 3")
            page.get_by_role("button", name="Stop").wait_for()
            eventually(lambda: store.runs()[0].status == "running")
            shows("Well,", is_done=False)
            leave()
            eventually(lambda: store.runs()[0].status == "cancelled")
        press("Regenerate")
        eventually(lambda: lines("asked").count("slow pay 3") == 3)
        shows("Well,", is_done=False)
        process.kill()
        page.get_by_role("alert").wait_for()
    with server(port):
        page.reload()
        shows("Well,", is_done=False)
        Path("go").touch()
        shows("So: Paid 3.")
        page.screenshot(path="chat.png", full_page=True)
        assert [text.removesuffix("Edit") for text in page.locator(".user").all_inner_texts()] == [
            *("fail", "[image/png] [bill.pdf] see", "cut", "refund 1", "refund 2", "never mind"),
            *["slow pay 3"] * 2,
        ]
        assert "Paying" not in page.inner_text("body")
        page.request.delete(f"http://127.0.0.1:{port}/shop/threads/first")
        press("Regenerate")
        press("Reload")
        expect(page.locator(".user")).to_have_count(0)
    assert lines("paid") == ["2", "3"]
