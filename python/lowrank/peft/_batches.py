"""How the ``adapter_names`` of a batch reach the layers of an accelerated model.

PEFT hooks every layer for the length of a call, so calls that overlap see each other's names. Here
the names belong to the calling thread.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from peft.tuners.lora import LoraLayer, LoraModel
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn

# A captured graph reads its index for as long as it lives, which nothing here can see.
_captured_indices: dict[int, Tensor] = {}


def _make_index(slots: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(slots, dtype=torch.int32, device=device)


@functools.lru_cache(maxsize=256)
def _cached_index(slots: tuple[int, ...], device: torch.device, copy: int = 0) -> Tensor:
    """It outlives the call, so it must be a plain tensor whatever modes the call is under.

    A graph with two indices needs two copies, or it would guard that they stay the same tensor.
    """
    with (
        torch.inference_mode(False),
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
    ):
        return _make_index(slots, device)


class Batch:
    """The adapter of each row."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.rows = len(names)
        self._unique = list(dict.fromkeys(names))
        self._slots = tuple([self._unique.index(name) for name in names])
        self._on_gpus: dict[int, Tensor] = {}
        self._into_views: dict[int, Tensor] = {}  # By the id of each layer.

    def prepare_for_compiler(self, layers: list[Any]) -> None:
        """An index into a layer's view is an input of a graph, which so serves any names."""
        indices: dict[tuple[str, ...], Tensor] = {}  # Most layers hold the same adapters.
        for layer in layers:
            held = tuple(layer._view["by_name"])
            if held not in indices:
                places = {name: place for place, name in enumerate(held)}
                slots = tuple([places.get(name, -1) for name in self.names])
                weight = next(layer.parameters())
                indices[held] = _cached_index(slots, weight.device, len(indices))
            self._into_views[id(layer)] = indices[held]

    def index_into_view(self, layer: nn.Module) -> Tensor | None:
        return self._into_views.get(id(layer))

    def choice_for(self, x: Tensor) -> tuple[list[str], Tensor]:
        """Some names, and each row's place among them, built once for all layers and steps."""
        if torch.compiler.is_compiling():
            return self._unique, _make_index(self._slots, x.device)
        if not x.is_cuda:
            return self._unique, _cached_index(self._slots, x.device)
        index = self._on_gpus.get(x.get_device())
        if index is None:
            index = self._on_gpus[x.get_device()] = _cached_index(self._slots, x.device)
        if torch.cuda.is_current_stream_capturing():
            _captured_indices[id(index)] = index
        return self._unique, index


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.batches: dict[int, Batch] = {}  # By the id of each module in a call that is running.


_this_thread = _ThisThread()


def batch_of(module: nn.Module) -> Batch | None:
    batches = _this_thread.batches
    return batches.get(id(module)) if batches else None


class TakesBatch:
    """A LoRA layer that calls batch_of() itself, and so needs no hook."""


def _pass_names(module: nn.Module, args: Any, kwargs: Any = None) -> Any:
    """The hook of PEFT's own modules. It gets no `kwargs` if another thread has just removed it."""
    batch = batch_of(module)
    if batch is None or kwargs is None:
        return None
    return args, kwargs | {"adapter_names": batch.names}


@functools.cache
def _role(kind: type) -> str:
    """These checks are slow for classes with a metaclass, and a model has few classes."""
    if issubclass(kind, TakesBatch):
        return "ours"
    if issubclass(kind, nn.DataParallel):
        return "threaded"
    return "hooked" if issubclass(kind, LoraLayer | AuxiliaryTrainingWrapper) else ""


class _StandIn(LoraLayer):
    """Is shown to PEFT in place of all modules that take names, and notes the names in its hook."""

    def __init__(self, model: nn.Module, cleanup: contextlib.ExitStack) -> None:
        self._cleanup = cleanup
        self.found: dict[str, list[Any]] = {"ours": [], "threaded": [], "hooked": [], "": []}
        self.lora_A: dict[str, Any] = {}
        self.lora_embedding_A: dict[str, Any] = {}
        unseen: list[Any] = [model]
        while unseen:
            module = unseen.pop()
            if module is None:
                continue
            kind: Any = type(module)
            role, children = _role(kind), module._modules
            self.found[role].append(module)
            unseen += [children["base_layer"]] if role == "ours" else children.values()
            if role and "lora_A" in children:
                self.lora_A.update(children["lora_A"]._modules)
                self.lora_embedding_A.update(children["lora_embedding_A"]._parameters)

    def register_forward_pre_hook(self, hook: Callable[..., Any], with_kwargs: bool) -> "_StandIn":
        batch = Batch(hook(self, (), {})[1]["adapter_names"])
        batch.prepare_for_compiler(self.found["ours"])
        modules = self.found["ours"] + self.found["hooked"]
        self._cleanup.callback(setattr, _this_thread, "batches", _this_thread.batches)
        _this_thread.batches = _this_thread.batches | dict.fromkeys(map(id, modules), batch)
        for module in self.found["hooked"]:
            self._cleanup.enter_context(
                module.register_forward_pre_hook(_pass_names, with_kwargs=True)
            )
        return self

    def remove(self) -> None:
        """PEFT does not call this after an exception, so `cleanup` does the work."""


class _ShortModel:
    """A model whose modules() are one stand-in. So are those of its encoder."""

    def __init__(self, module: nn.Module, cleanup: contextlib.ExitStack) -> None:
        self._module = module
        self._cleanup = cleanup
        self._found: list[_StandIn] = []

    def _shortened(self, module: Any) -> Any:
        if module is self._module:
            return self
        return None if module is None else _ShortModel(module, self._cleanup)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        if name == "get_encoder":
            return lambda: self._shortened(value())
        return self._shortened(value) if name == "model" else value

    def modules(self) -> list[_StandIn]:
        self._found = self._found or [_StandIn(self._module, self._cleanup)]
        return self._found


class FusedLoraModel(LoraModel):
    """At each step PEFT walks every module twice and hooks every layer, which takes longer than
    the layers' launches. So its code, which also checks the names and repeats them for beams, is
    run on a short model."""

    @contextlib.contextmanager
    def _enable_peft_forward_hooks(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        usual = kwargs.get("adapter_names") is not None and kwargs.get("alora_offsets") is None
        if not usual:
            with LoraModel._enable_peft_forward_hooks(self, *args, **kwargs):
                yield
            return
        with self._note_names(args, kwargs):
            yield

    @torch.compiler.disable
    def _note_names(self, args: Any, kwargs: Any) -> contextlib.ExitStack:
        """Until the result is closed. A compiled graph begins after this, and never sees a name."""
        with contextlib.ExitStack() as cleanup:
            short = _ShortModel(self, cleanup)
            # DataParallel runs copies of the layers in threads of its own, which only hooks reach.
            model = self if short.modules()[0].found["threaded"] else short
            cleanup.enter_context(LoraModel._enable_peft_forward_hooks(model, *args, **kwargs))
            return cleanup.pop_all()


FusedLoraModel.__name__ = LoraModel.__name__
FusedLoraModel.__module__ = "lowrank._peft_batches"
