"""The mark for tests that run a real model."""

import os
from importlib.util import find_spec

import pytest

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def real_model_marks(*more_packages):
    """Marks that skip a test unless real models are asked for and can run."""
    packages = ("torch", "transformers", "llguidance", *more_packages)
    missing = [name for name in packages if find_spec(name) is None]
    return [
        pytest.mark.local_model,
        pytest.mark.skipif(
            os.environ.get("AGENTGRAPH_TEST_MODELS") != "1",
            reason="downloads and runs a model: set AGENTGRAPH_TEST_MODELS=1",
        ),
        pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}"),
    ]


def needs_real_model(test):
    for mark in real_model_marks():
        test = mark(test)
    return test
