"""`LocalModel`: the asynchronous front of a model that computes on another thread."""

import asyncio
import math
import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from agentgraph.errors import ModelError
from agentgraph.journal.usage import NOTHING
from agentgraph.models.base import OnText, Reply, Request, callable_tools
from agentgraph.models.local.download import first_line, model_folder
from agentgraph.models.messages import with_texts_inline
from agentgraph.models.prices import Price, report_usage
from agentgraph.support.extras import how_to_install

if TYPE_CHECKING:
    from agentgraph.models.local.generator import Generator

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_PACKAGES = ("torch", "transformers", "llguidance")
_WAITING = "OMP_WAIT_POLICY"

# One request already uses every core. So all models share one thread, which also keeps requests
# from different loops out of each other's cache.
_WORKER = ThreadPoolExecutor(1, "agentgraph-local-model")


class LocalModel:
    """A transformers chat model that runs on this machine, from a hub id or a folder.

    It is downloaded and loaded at the first request. A grammar holds its replies to the tool
    choice and the schemas. `max_tokens` bounds one reply. At temperature 0 it always takes the
    likeliest token; above that, `seed` makes its choices repeatable. `device` is `cpu`, `cuda`,
    `cuda:N` or `mps`; `auto` takes a GPU if there is one that holds the model.
    """

    wants_example = True
    """Asks `ReActAgent` for a worked example, without which a small model skips the tools."""
    price = Price(0, 0)

    def __init__(
        self,
        id_or_folder: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        max_tokens: int = 512,
        temperature: float = 0,
        seed: int | None = None,
        device: str = "auto",
    ) -> None:
        self.name = os.fspath(id_or_folder)
        if not self.name:
            raise ModelError(f"A local model needs a folder or a hub id, such as {DEFAULT_MODEL}.")
        if not isinstance(max_tokens, int) or max_tokens < 1:
            raise ModelError(f"max_tokens must be a whole number above 0, not {max_tokens!r}.")
        if not 0 <= temperature < math.inf:
            raise ModelError(f"temperature must be a number from 0 up, not {temperature!r}.")
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", str(device)):
            raise ModelError(f"device must be auto, cpu, cuda, cuda:N or mps, not {device!r}.")
        self.device = str(device)
        self.max_tokens = max_tokens
        self.temperature = temperature
        self.seed = seed
        self._lock = threading.Lock()
        self._loading: Future[Generator] | None = None

    def __repr__(self) -> str:
        return f"LocalModel({self.name!r})"

    async def generate(self, request: Request, on_text: OnText | None = None) -> Reply:
        """Answer `request`, or raise `ModelError`. With `on_text`, stream the text to it."""
        request = replace(request, messages=list(map(with_texts_inline, request.messages)))
        _check_request(request)
        generator = await asyncio.wrap_future(self._load_once())
        loop = asyncio.get_running_loop()
        pieces: asyncio.Queue[str | None] = asyncio.Queue()
        abandoned = threading.Event()

        def send(piece: str | None) -> None:
            with suppress(RuntimeError):  # The loop may have closed since a cancellation.
                loop.call_soon_threadsafe(pieces.put_nowait, piece)

        def checkpoint() -> None:
            if abandoned.is_set() or loop.is_closed():
                raise CancelledError

        work = _WORKER.submit(self._reply, generator, request, send, checkpoint)
        work.add_done_callback(lambda _: send(None))
        try:
            while (piece := await pieces.get()) is not None:
                if piece and on_text:
                    on_text(piece)
            return report_usage(replace(work.result(), model=self.name, cost=NOTHING))
        finally:
            abandoned.set()
            work.cancel()

    def _reply(
        self, generator: "Generator", request: Request, send: OnText, checkpoint: Callable[[], None]
    ) -> Reply:
        from agentgraph.models.local.generator import Sampling

        sampling = Sampling(self.max_tokens, self.temperature, self.seed)
        try:
            return generator.reply(request, sampling, send, checkpoint)
        except (ModelError, CancelledError):
            raise
        except Exception as error:
            raise ModelError(f"{self.name} failed to reply: {first_line(error)}.") from error

    def _load_once(self) -> "Future[Generator]":
        with self._lock:
            if self._loading is None or (self._loading.done() and self._loading.exception()):
                self._loading = Future()
                # A running future ignores cancellation, so one caller cannot stop it for all.
                self._loading.set_running_or_notify_cancel()
                # A daemon, so that Ctrl-C does not wait for the rest of a download.
                threading.Thread(target=self._load, args=[self._loading], daemon=True).start()
            return self._loading

    def _load(self, loading: "Future[Generator]") -> None:
        try:
            _check_packages()
            folder = model_folder(self.name)
            loading.set_result(_WORKER.submit(_open, folder, self.device).result())
        except ModelError as error:
            loading.set_exception(error)
        except Exception as error:
            failure = ModelError(f"{self.name} could not be loaded: {first_line(error)}.")
            failure.__cause__ = error
            loading.set_exception(failure)


def _open(folder: Path, device: str) -> "Generator":
    # By default torch's threads spin as they wait for each other, so one busy process beside them
    # makes a reply several times slower. OpenMP reads this once, as it loads.
    is_chosen = _WAITING in os.environ
    os.environ.setdefault(_WAITING, "PASSIVE")
    try:
        from agentgraph.models.local.generator import Generator

        return Generator(folder, device)
    finally:
        if not is_chosen:
            del os.environ[_WAITING]


def _check_packages() -> None:
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise ModelError(f"The local model needs {', '.join(missing)}. {how_to_install('local')}")


def _check_request(request: Request) -> None:
    if not request.messages:
        raise ModelError("The request has no messages. Give it at least one.")
    if any(message.images for message in request.messages):
        raise ModelError(
            "The local model reads no images. Remove them, or use a vision model.",
            code="unsupported_image",
        )
    if any(message.documents for message in request.messages):
        raise ModelError(
            "The local model cannot read a PDF. Pass its text as Document(text=...).",
            code="unsupported_document",
        )
    callable_tools(request)  # raises for a bad tool_choice, before the model is loaded
