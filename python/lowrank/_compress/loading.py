"""Opens a compressed model, by the hook with which transformers' quantizers replace layers."""

from typing import Any

import transformers
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..nn import LowRankLinear
from . import record
from .selection import dense_weight, is_dense_layer

# The options that say where a model's files are.
_PLACES = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)


@register_quantization_config(record.METHOD)
class LowRankConfig(QuantizationConfigMixin):
    def __init__(self, version: Any = None, ranks: Any = None, **_: Any) -> None:
        if version != record.VERSION:
            raise ValueError(
                f"lowrank: expected a compressed model of format version {record.VERSION}, but "
                f"this one has version {version!r}. A later version needs a newer lowrank."
            )
        if not isinstance(ranks, dict) or not all(
            type(rank) is int and rank >= 0 for rank in ranks.values()
        ):
            raise ValueError(
                f"lowrank: expected the config's ranks to map layers to integers, but got {ranks!r}"
            )
        self.quant_method = record.METHOD
        self.version = version
        self.ranks = ranks


@register_quantizer(record.METHOD)
class LowRankLoader(HfQuantizer):
    requires_calibration = True  # It cannot compress while it loads.
    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        modules = dict(model.named_modules())
        for name, rank in self.quantization_config.ranks.items():
            dense = modules.get(name)
            if dense is None or not is_dense_layer(dense):
                raise ValueError(
                    f"lowrank: expected the config's ranks to name linear layers of "
                    f"{type(model).__name__}, but {name!r} is none"
                )
            n, m = dense_weight(dense).shape
            model.set_submodule(
                name, LowRankLinear(m, n, rank, dense.bias is not None, "meta", dense.weight.dtype)
            )
        record.untie(model)
        # With a quantizer, transformers takes a tensor of any shape.
        self._shapes = {key: own.shape for key, own in model.state_dict().items()}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        for key, own in model.state_dict(keep_vars=True).items():
            if own.shape != self._shapes.get(key, own.shape):
                raise ValueError(
                    f"lowrank: expected {key} of shape {tuple(self._shapes[key])}, as the config "
                    f"has it, but the saved one has shape {tuple(own.shape)}"
                )
            compressed = key.rpartition(".")[0] in self.quantization_config.ranks
            if compressed and not (own.is_meta or getattr(own, "_is_hf_initialized", False)):
                raise ValueError(f"lowrank: the saved model lacks {key}")
        # From here on it is a plain model, which can be cast, compiled and trained.
        self.remove_quantization_config(model)
        for module in model.modules():
            vars(getattr(module, "config", model.config)).pop("_is_quantized", None)
        record.note_ranks(model)


def load(path: Any, options: dict[str, Any]) -> Any:
    config = options.get("config")
    if not isinstance(config, transformers.PreTrainedConfig):
        places = {key: options[key] for key in _PLACES if key in options}
        config = transformers.AutoConfig.from_pretrained(config or path, **places)
    method = dict(getattr(config, "quantization_config", None) or {}).get("quant_method")
    if method != record.METHOD:
        raise ValueError(
            "lowrank: expected a model that was saved after lowrank.compress, but the config at "
            f"{path} has no record of that"
        )
    name = (config.architectures or [""])[0]
    remote = [
        auto for auto, own in getattr(config, "auto_map", {}).items() if own.endswith(f".{name}")
    ]
    kind = getattr(transformers, remote[0] if remote else name, None)
    if kind is None:
        raise ValueError(
            "lowrank: expected the config's architectures to name a class of transformers, "
            f"but got {config.architectures}"
        )
    model, found = kind.from_pretrained(path, **options | {"output_loading_info": True})
    if found["missing_keys"]:
        raise ValueError(
            f"lowrank: the saved model lacks {', '.join(sorted(found['missing_keys']))}"
        )
    return (model, found) if options.get("output_loading_info") else model
