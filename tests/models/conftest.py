from contextlib import ExitStack

import pytest

from tests.loopback import Loopback
from tests.models.strict.claude import Claude
from tests.models.strict.gemini import Google
from tests.models.strict.openai import Chat, Responses


@pytest.fixture
def server():
    with Loopback() as running:
        yield running


@pytest.fixture
def serve():
    """Starts a strict stand-in for an API, on a server of its own."""
    with ExitStack() as stack:

        def start(kind):
            pytest.importorskip(kind.extra, reason=f"{kind.extra} is not installed")
            return kind(stack.enter_context(Loopback()))

        yield start


@pytest.fixture(params=[Chat, Responses, Claude, Google], ids=lambda kind: kind.__name__)
def api(request, serve):
    return serve(request.param)


@pytest.fixture(params=[Chat, Responses, Claude, Google], ids=lambda kind: f"to{kind.__name__}")
def other_api(request, serve):
    return serve(request.param)


@pytest.fixture
def claude(serve):
    return serve(Claude)


@pytest.fixture
def google(serve):
    return serve(Google)
