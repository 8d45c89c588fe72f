"""Runs the LoRA layers of a PEFT model on lowrank's kernels. It needs ``torch-lowrank[peft]``."""

from dataclasses import dataclass, field
from types import ModuleType

import torch

from ._optional import import_with_extra

__all__ = ["Report", "accelerate", "restore"]


@dataclass(frozen=True)
class Report:
    """The LoRA layers that run on lowrank, and for each other one why it does not."""

    changed: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"{len(self.changed)} layers changed, {len(self.skipped)} skipped"]
        return "\n".join(lines + [f"  {name}: {reason}" for name, reason in self.skipped.items()])


def _layers(model: torch.nn.Module) -> ModuleType:
    """PEFT takes seconds to import, so it waits until now."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"lowrank: expected model to be a torch.nn.Module, but got {type(model).__name__}"
        )
    return import_with_extra("_peft_layers", "peft")


def accelerate(model: torch.nn.Module) -> Report:
    """Changes the class of each plain LoRA layer in place. No parameter is touched.

    Call it again after adding an adapter that targets other layers. Whatever lowrank cannot do for
    a call, such as DoRA or a merged adapter, still runs PEFT's own code.
    """
    layers = _layers(model)
    report = Report()
    for name, module in model.named_modules():
        if isinstance(module, layers.LoraLayer):
            if reason := layers.reason_to_skip(module):
                report.skipped[name] = reason
                continue
            report.changed.append(name)
        if type(module) in layers.REPLACEMENTS:
            module.__class__ = layers.REPLACEMENTS[type(module)]
    return report


def restore(model: torch.nn.Module) -> None:
    """Undoes :func:`accelerate`."""
    originals = {ours: theirs for theirs, ours in _layers(model).REPLACEMENTS.items()}
    for module in model.modules():
        if type(module) in originals:
            module.__class__ = originals[type(module)]
            module.__dict__.pop("lowrank_batch", None)
