"""Loading a network onto a GPU or the CPU, and running it with a cache of the tokens it has read.

On a CPU the matrices stay in 16 bits, mapped from the file, and everything between them is float32.
So it takes no more memory than its file, and only the matrix product depends on the CPU.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import AutoModelForCausalLM
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import logging

# A long prompt is read in parts, which bounds both memory and the wait for a cancellation.
_TOKENS_PER_PASS = 512
_SPARE_TOKENS = 512
# Up to this many tokens, emulated 16-bit arithmetic costs less than widening the matrix.
_FEW_TOKENS = 4
# A widened block of this many weights still fits the processor's cache.
_BLOCK_SIZE = 2**20


class CachedNetwork:
    """Predicts the next token, and reads only the tokens that it has not seen in that place."""

    def __init__(self, network: Any) -> None:
        self._network = network
        self._device = network.device
        self._checkpoint: Callable[[], None] = lambda: None
        self._forget()
        for module in network.modules():
            if isinstance(module, GradientCheckpointingLayer):  # One block of the network.
                module.register_forward_pre_hook(lambda _module, _inputs: self._checkpoint())

    @property
    def can_go_back(self) -> bool:
        """Whether it can forget its last tokens alone, which a recurrent layer cannot."""
        return all(isinstance(layer, _InPlaceLayer) for layer in self._cache.layers)

    @property
    def length(self) -> int:
        """How many tokens it has read."""
        return len(self._tokens)

    def rewind(self, prompt: Sequence[int]) -> int:
        """Keep what `prompt` shares with the tokens read so far, and give that length."""
        if not self.can_go_back:
            self._forget()
            return 0
        # The last token is always read again, because its prediction was not kept.
        limit = min(len(self._tokens), len(prompt) - 1)
        shared = next((n for n in range(limit) if self._tokens[n] != prompt[n]), limit)
        # This also evens out the layers after a pass that was cancelled half-way.
        self._truncate(shared)
        return shared

    def take_back(self, count: int) -> None:
        """Forget the last `count` tokens."""
        if count:
            self._truncate(len(self._tokens) - count)

    @torch.inference_mode()
    def read(self, tokens: Sequence[int], last: int, checkpoint: Callable[[], None]) -> Tensor:
        """Read `tokens`, and give the logits after each of the `last`. `checkpoint` may raise."""
        self._checkpoint = checkpoint
        rows = []
        for start in range(0, len(tokens), _TOKENS_PER_PASS):
            checkpoint()
            part = tokens[start : start + _TOKENS_PER_PASS]
            output = self._network(
                torch.tensor([part], device=self._device),
                cache=self._cache,
                use_cache=True,
                logits_to_keep=last,
            )
            self._tokens += part
            rows.append(output.logits[0])
        return torch.cat(rows)[-last:].to("cpu", torch.float32)

    def _truncate(self, length: int) -> None:
        del self._tokens[length:]
        for layer in self._cache.layers:
            layer.truncate(length)

    def _forget(self) -> None:
        self._tokens: list[int] = []
        self._cache: Any = DynamicCache(config=self._network.config)
        # The attention mask applies a sliding window, so such a layer may keep every token.
        plain = (DynamicLayer, DynamicSlidingWindowLayer)
        if all(type(layer) in plain for layer in self._cache.layers):
            self._cache.layers = [_InPlaceLayer() for _ in self._cache.layers]


class _InPlaceLayer(DynamicLayer):
    """Keys and values with room to grow. `DynamicLayer` copies them all for each new token."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._buffers: list[Tensor] = []

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        added = (key_states, value_states)
        if not self._buffers:
            self.lazy_initialization(*added)
            self._buffers = [states[:, :, :0] for states in added]
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        if end > self._buffers[0].shape[2]:
            room = (0, 0, 0, end - start + _SPARE_TOKENS)
            self._buffers = [torch.nn.functional.pad(b[:, :, :start], room) for b in self._buffers]
        for buffer, states in zip(self._buffers, added, strict=True):
            buffer[:, :, start:end] = states
        self.truncate(end)
        return self._buffers[0][:, :, :end], self._buffers[1][:, :, :end]

    def truncate(self, length: int) -> None:
        if self._buffers:
            self.keys, self.values = (buffer[:, :, :length] for buffer in self._buffers)


def load_network(folder: Path, device: str) -> Any:
    """The causal language model in `folder`. No code or pickle from the folder is run."""
    gpus = _gpus()
    if device not in ("auto", "cpu", *gpus):
        raise ValueError(f"torch finds no device {device}, only {', '.join(['cpu', *gpus])}")
    with _without_progress_bar():
        network: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype="auto", use_safetensors=True, trust_remote_code=False
        )
    if device == "auto":
        # Beside the weights, it needs room for a long conversation.
        fits = gpus and network.get_memory_footprint() * 1.25 < _free_bytes(gpus[0])
        device = gpus[0] if fits else "cpu"
    return _for_cpu(network) if device == "cpu" else network.to(device)


def is_quick_in_bulk(network: Any) -> bool:
    """Whether a pass costs it little more for a dozen tokens than for one."""
    dtype = network.get_input_embeddings().weight.dtype
    return bool(network.device.type != "cpu") or _multiplies_natively(dtype)


def _gpus() -> list[str]:
    if torch.cuda.is_available():
        return ["cuda", *(f"cuda:{number}" for number in range(torch.cuda.device_count()))]
    return ["mps"] if torch.backends.mps.is_available() else []


def _free_bytes(gpu: str) -> int:
    return torch.mps.recommended_max_memory() if gpu == "mps" else torch.cuda.mem_get_info()[0]


def _for_cpu(network: Any) -> Any:
    native = _multiplies_natively(network.dtype)
    for module in list(network.modules()):
        for name, child in module.named_children():
            if type(child) is nn.Linear and child.weight.dtype != torch.float32:
                setattr(module, name, _NarrowLinear(child, native))
        if isinstance(module, nn.Embedding):
            module.register_forward_hook(lambda _module, _tokens, vectors: vectors.float())
        elif type(module) is not nn.Linear:
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.float()
    return network


@contextmanager
def _without_progress_bar() -> Iterator[None]:
    previous = logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)


def _multiplies_natively(dtype: torch.dtype) -> bool:
    if dtype != torch.bfloat16 or not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return False
    # oneDNN also claims support on older AVX-512 processors, where it only emulates.
    features = torch.cpu.get_capabilities()
    has_instructions = any(present for name, present in features.items() if "bf16" in name)
    return has_instructions and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


class _NarrowLinear(nn.Module):
    """A linear layer with 16-bit weights between float32 input and output."""

    def __init__(self, layer: nn.Linear, native: bool) -> None:
        super().__init__()
        self.weight = layer.weight
        self.bias = layer.bias
        self._native = native

    def forward(self, inputs: Tensor) -> Tensor:
        tokens = inputs.numel() // inputs.shape[-1]
        if tokens == 1:
            product = self._multiply_vector(inputs)
        elif self._native or tokens <= _FEW_TOKENS:
            product = self._multiply(inputs)
        else:
            product = self._multiply_widened(inputs)
        return product if self.bias is None else product + self.bias

    def _multiply(self, inputs: Tensor) -> Tensor:
        return linear(inputs.to(self.weight.dtype), self.weight).float()

    def _multiply_vector(self, inputs: Tensor) -> Tensor:
        # For one token, torch's own kernel is nearly twice as fast as oneDNN's.
        backend: Any = torch.backends.mkldnn
        enabled, backend.enabled = backend.enabled, False
        try:
            return self._multiply(inputs)
        finally:
            backend.enabled = enabled

    def _multiply_widened(self, inputs: Tensor) -> Tensor:
        blocks = torch.split(self.weight, max(1, _BLOCK_SIZE // self.weight.shape[1]))
        return torch.cat([linear(inputs, block.float()) for block in blocks], dim=-1)
