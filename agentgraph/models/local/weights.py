"""Loading a network onto a GPU, or so that it is fast on any CPU in no more memory than its file.

On a CPU the matrices stay in 16 bits, mapped from the file, and everything between them is float32.
Only the matrix product then depends on the CPU.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import AutoModelForCausalLM
from transformers.utils import logging

# Up to this many tokens, emulated 16-bit arithmetic costs less than widening the matrix.
_FEW_TOKENS = 4
# A widened block of this many weights still fits the processor's cache.
_BLOCK_SIZE = 2**20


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
