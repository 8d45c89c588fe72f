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


def _make_index(names: tuple[str, ...], device: torch.device) -> tuple[list[str], Tensor]:
    unique = list(dict.fromkeys(names))
    return unique, torch.tensor(
        [unique.index(name) for name in names], dtype=torch.int32, device=device
    )


@functools.lru_cache(maxsize=256)
def _cached_index(names: tuple[str, ...], device: torch.device) -> tuple[list[str], Tensor]:
    with torch.inference_mode(False):
        return _make_index(names, device)


def index_of(names: Sequence[str], x: Tensor) -> tuple[list[str], Tensor]:
    """The adapters of a batch and each row's place among them, built once for all layers."""
    if torch.compiler.is_compiling():
        return _make_index(tuple(names), x.device)
    unique, index = _cached_index(tuple(names), x.device)
    if x.is_cuda and id(index) not in _captured_indices and torch.cuda.is_current_stream_capturing():
        _captured_indices[id(index)] = index
    return unique, index


class TakesNames:
    """A LoRA layer that is given the names as an attribute, where PEFT would add a hook."""

    batch_names: Sequence[str] | None = None


class _StandIn(LoraLayer):
    """Is shown to PEFT in place of all such layers, and passes on the names in its hook."""

    def __init__(self, layers: list[nn.Module]) -> None:
        self._states = [layer.__dict__ for layer in layers]
        self._before = [state.get("batch_names") for state in self._states]
        self.lora_A: dict[str, Any] = {}
        self.lora_embedding_A: dict[str, Any] = {}
        for state in self._states:
            self.lora_A.update(state["_modules"]["lora_A"]._modules)

    def register_forward_pre_hook(self, hook: Callable[..., Any], with_kwargs: bool) -> "_StandIn":
        names = hook(self, (), {})[1]["adapter_names"]
        for state in self._states:
            state["batch_names"] = names
        return self

    def remove(self) -> None:
        for state, names in zip(self._states, self._before, strict=True):
            state["batch_names"] = names


class _ShortModel:
    """A LoraModel whose modules() has the stand-in, and none of the adapters' own parts."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._others: list[nn.Module] = []
        self._layers: list[nn.Module] = []
        self._visit(model)
        self.stand_in = _StandIn(self._layers)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def modules(self) -> list[Any]:
        return [*dict.fromkeys(self._others), self.stand_in]

    def _visit(self, module: nn.Module) -> None:
        children = module._modules
        takes_names = isinstance(module, TakesNames)
        (self._layers if takes_names else self._others).append(module)
        for child in [children["base_layer"]] if takes_names else children.values():
            if child is not None:
                self._visit(child)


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
