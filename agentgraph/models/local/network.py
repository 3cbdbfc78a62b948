"""A network together with its memory of the tokens that it has already read."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_layers import GradientCheckpointingLayer

# A long prompt is read in parts, which bounds both memory and the wait for a cancellation.
_TOKENS_PER_PASS = 512
_SPARE_TOKENS = 512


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
