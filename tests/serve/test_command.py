import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.cli.driving import refusal
from tests.serve.load import TOKEN, kill_trial, server
from tests.serve.serving import User
from tests.servers import free_ports

PAGE = Path(__file__).parents[2] / "docs/serving.md"


def test_the_manuals_walk_through():
    if not (shutil.which("curl") and shutil.which("jq")):
        pytest.skip("needs curl and jq")
    command, script = re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.DOTALL)
    with server(".", port := free_ports(1)[0], *command.split()[2:]):
        environment = os.environ | {"AGENTGRAPH_TOKEN": TOKEN, "no_proxy": "*"}
        said = subprocess.check_output(
            ["bash", "-ec", script.replace("8000", str(port))], env=environment, text=True
        )
        assert User(f"http://127.0.0.1:{port}", "wrong").http.get("/questions").status_code == 401
    assert re.search(r'"paused".*"done".*receipt-', said, re.DOTALL)
    assert Path("refunds.txt").read_text().endswith(" 250.00\n")


def test_only_the_users_own_function_opens_it_to_others():
    assert "--authenticate" in refusal("serve", "refund", "--host", "127.0.0.2")
    with server(
        ".",
        port := free_ports(1)[0],
        "refund",
        "--authenticate",
        "tests.serve.serving:authenticate",
    ):
        ada = User(f"http://127.0.0.1:{port}", "ada")
        assert ada.stop(ada.start("refund", {"amount": 5}))["questions"][0]["may_answer"] is False


def test_an_option_that_would_be_ignored_is_refused():
    address = f"127.0.0.1:{free_ports(1)[0]}"
    assert "workers" in refusal("serve", "refund", "--model", "local", "--temporal", address)
    Path("shop_app.py").write_text(
        "from agentgraph.graphs.refund import graph\n"
        "from agentgraph.serve import Served\n"
        "served = Served(graph)\n"
    )
    assert "shop_app.py:served" in refusal("serve", "shop_app.py")


def test_kills_lose_no_accepted_run_and_repeat_no_effect():
    counts = kill_trial(".", runs=45, kills=2)
    assert (counts["runs"], counts["lost"], counts["repeated"]) == (45, 0, 0)
