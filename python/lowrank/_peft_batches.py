"""How the ``adapter_names`` of a batch reach the layers of an accelerated model."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from peft.tuners.lora import LoraLayer, LoraModel
from torch import Tensor, nn

# A captured graph reads its index for as long as it lives, which nothing here can see.
_captured_indices: dict[int, Tensor] = {}


def _make_index(slots: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(slots, dtype=torch.int32, device=device)


@functools.lru_cache(maxsize=256)
def _cached_index(slots: tuple[int, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return _make_index(slots, device)


class Batch:
    """The adapter of each row."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.unique = list(dict.fromkeys(names))
        self._slots = tuple([self.unique.index(name) for name in names])
        self._on_gpus: dict[int, Tensor] = {}

    def index_for(self, x: Tensor) -> Tensor:
        """Each row's place in `unique`, built once for all layers and steps."""
        if torch.compiler.is_compiling():
            return _make_index(self._slots, x.device)
        if not x.is_cuda:
            return _cached_index(self._slots, x.device)
        index = self._on_gpus.get(x.get_device())
        if index is None:
            index = self._on_gpus[x.get_device()] = _cached_index(self._slots, x.device)
        if torch.cuda.is_current_stream_capturing():
            _captured_indices[id(index)] = index
        return index


class TakesBatch:
    """A LoRA layer that is given the names as an attribute, where PEFT would add a hook."""

    lowrank_batch: Batch | None = None


class _StandIn(LoraLayer):
    """Is shown to PEFT in place of all such layers, and passes on the names in its hook."""

    def __init__(self, layers: list[Any]) -> None:
        self._states = [layer.__dict__ for layer in layers]
        self._before = [state.get("lowrank_batch") for state in self._states]
        self.lora_A: dict[str, Any] = {}
        self.lora_embedding_A: dict[str, Any] = {}
        for state in self._states:
            self.lora_A.update(state["_modules"]["lora_A"]._modules)

    def register_forward_pre_hook(self, hook: Callable[..., Any], with_kwargs: bool) -> "_StandIn":
        batch = Batch(hook(self, (), {})[1]["adapter_names"])
        for state in self._states:
            state["lowrank_batch"] = batch
        return self

    def remove(self) -> None:
        for state, batch in zip(self._states, self._before, strict=True):
            state["lowrank_batch"] = batch


@functools.cache
def _is_from_peft(kind: type) -> bool:
    return any(base.__module__.startswith("peft.") for base in kind.__mro__)


class _ShortModel:
    """A LoraModel whose modules() are the stand-in and PEFT's other modules."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        layers, others = [], []
        unseen: list[Any] = [model]
        while unseen:
            module = unseen.pop()
            kind: Any = type(module)
            if issubclass(kind, TakesBatch):
                layers.append(module)
                unseen.append(module._modules["base_layer"])
            elif module is not None:
                unseen += module._modules.values()
                if _is_from_peft(kind):
                    others.append(module)
        self.stand_in = _StandIn(layers)
        self._found = [*dict.fromkeys(others), self.stand_in]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def modules(self) -> list[Any]:
        return self._found


class FusedLoraModel(LoraModel):
    """At each step PEFT walks every module twice and hooks every layer, which takes longer than
    the layers' launches. So its code, which also checks the names and repeats them for beams, is
    run on a short model."""

    @contextlib.contextmanager
    def _enable_peft_forward_hooks(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        usual = kwargs.get("adapter_names") is not None and kwargs.get("alora_offsets") is None
        model = _ShortModel(self) if usual and not torch.compiler.is_compiling() else self
        try:
            with LoraModel._enable_peft_forward_hooks(model, *args, **kwargs):
                yield
        finally:
            if model is not self:
                model.stand_in.remove()
