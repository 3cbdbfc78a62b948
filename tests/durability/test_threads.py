from pathlib import Path

import pytest

from tests.durability.threads import trial


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_killed_processes_lose_double_and_misplace_no_message(kind, request):
    location = (
        request.getfixturevalue("database")
        if kind == "postgres"
        else str(Path("runs.db").resolve())
    )
    counts = trial(location, threads=6, rounds=4, kills=3)
    assert counts.pop("kills") > 0
    assert {name: count for name, count in counts.items() if count} == {"messages": 96}
