"""An adapter in and out of PEFT's files."""

import collections
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxops._files import guard
from jaxops._files.fields import Fields
from jaxops._files.huggingface import writing
from jaxops._files.huggingface.checkpoint import Checkpoint
from jaxops._files.huggingface.layout import ADAPTER_FILES, ADAPTER_SETTINGS, ADAPTER_WEIGHTS
from jaxops._models import families
from jaxops._models.adapters import modules
from jaxops._models.adapters.modules import Module
from jaxops._models.decoder import Config
from jaxops._models.huggingface import names
from jaxops._models.parameters import split_name

Pairs = dict[str, dict[str, np.ndarray]]

_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# Those that are read, and those that leave a trained adapter's result alone. Any other must be off.
_KNOWN = """
    r lora_alpha use_rslora rank_pattern alpha_pattern target_modules exclude_modules
    layers_to_transform layers_pattern peft_version base_model_name_or_path revision auto_mapping
    inference_mode lora_dropout fan_in_fan_out megatron_core qalora_group_size ensure_weight_tying
    runtime_config eva_config corda_config astra_config lora_ga_config loftq_config
"""
_HARMLESS = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    # The others, such as PiSSA, also change the model's own weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}


def read(folder: Path, config: Config) -> tuple[Pairs, dict[str, float], bool]:
    """A and B of each module, its alpha, and whether it is rsLoRA."""
    with guard.guarded(folder / name for name in ADAPTER_FILES):
        fields = _settings(folder)
        checkpoint = Checkpoint(folder, ADAPTER_WEIGHTS, ADAPTER_SETTINGS)
        pairs, alphas = {}, {}
        for name, module in _modules(checkpoint, fields, config).items():
            ranks, key = _applying(fields, "r", "rank_pattern", name)
            rank, (out, width) = ranks.count(key, 8), module.parameter.shape
            pairs[name] = {
                x: _values(checkpoint, _tensor_name(name, x), shape)
                for x, shape in {"A": (rank, width), "B": (out, rank)}.items()
            }
            source, key = _applying(fields, "lora_alpha", "alpha_pattern", name)
            alphas[name] = source.positive(key, 8)
    return pairs, alphas, fields.flag("use_rslora")


def _settings(folder: Path) -> Fields:
    fields = Fields.read(folder / ADAPTER_SETTINGS)
    for key in sorted(fields.values.keys() - _KNOWN.split(), key=lambda x: (x != "peft_type", x)):
        # An empty object turns a variant on, with its defaults.
        fields.expect(key, *_HARMLESS.get(key, (False, [])))
    return fields


def _modules(checkpoint: Checkpoint, fields: Fields, config: Config) -> dict[str, Module]:
    """Those of the tensors, by their names there. They must be those of the settings."""
    spare, found = f"{names.NOT_TEXT}|{families.in_transformers(config).spare}", {}
    for tensor in sorted(checkpoint.unused):
        if not (match := _TENSOR.fullmatch(tensor)):
            raise ValueError(f"the adapter has the tensor {tensor!r:.200}, which is not supported")
        name = match[1]
        if name in modules.by_spelling(config) or not re.search(spare, f"{name}."):
            found[name] = modules.find(config, name)
            if not _is_target(fields, found[name], name):
                raise ValueError(f"{fields.origin} does not target {name}, which has tensors")
    if len(present := set(found.values())) < len(found) or not found:
        raise ValueError(f"{ADAPTER_WEIGHTS} must change some of the model's matrices, each once")
    for module in modules.every(config):
        if module not in present and module.is_linear and _is_target(fields, module, module.name):
            raise ValueError(
                f"{fields.origin} targets {module.name}, which has no tensors; "
                "the adapter may be for another model"
            )
    return found


def _is_target(fields: Fields, module: Module, name: str) -> bool:
    def is_among(key: str) -> bool:
        given = fields.get(key)
        return module.is_among(given if isinstance(given, str) else fields.items(key, str), name)

    if fields.get("exclude_modules") and is_among("exclude_modules"):
        return False
    key = "layers_to_transform"
    layers = (
        [fields.get(key)] if type(fields.get(key)) is int else fields.items(key, int, default=[])
    )
    return is_among("target_modules") and (not layers or split_name(module.whole.name)[0] in layers)


def _applying(fields: Fields, key: str, exceptions: str, name: str) -> tuple[Fields, str]:
    """Where a module's setting is: under the first of the `exceptions` that matches, if any."""
    section = fields.section(exceptions)
    found = (x for x in section.values if modules.matches(rf"(.*\.)?({x})", name))
    return next(((section, pattern) for pattern in found), (fields, key))


def _tensor_name(module: str, factor: str) -> str:
    return f"base_model.model.{module}.lora_{factor}.weight"


def _values(checkpoint: Checkpoint, name: str, shape: tuple[int, int]) -> np.ndarray:
    return _finite(name, checkpoint.floats(name, shape).values())


def _finite(name: str, values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values := values.astype(np.float32)).all():
        raise ValueError(f"the tensor {name} holds NaN or infinity")
    return values


def write(
    folder: Path, pairs: Pairs, alphas: Mapping[str, float], rslora: bool, base_model: str | None
) -> None:
    rank, ranks = _with_exceptions({name: len(pair["A"]) for name, pair in pairs.items()})
    alpha, others = _with_exceptions({k: int(x) if x % 1 == 0 else x for k, x in alphas.items()})
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model and str(base_model),
        "r": rank,
        "rank_pattern": ranks,
        "lora_alpha": alpha,
        "alpha_pattern": others,
        "use_rslora": rslora,
        "target_modules": sorted(pairs),
    }
    tensors = {
        (name := _tensor_name(module, factor)): writing.Lazy.of(_finite(name, values))
        for module, pair in pairs.items()
        for factor, values in pair.items()
    }
    if (folder / "config.json").exists():  # transformers would apply it unasked; `load` refuses.
        raise FileExistsError(f"{folder} holds a model; save the adapter to another folder")
    with writing.replacing_files(folder, ADAPTER_SETTINGS, ADAPTER_FILES) as new:
        writing.safetensors(new / ADAPTER_WEIGHTS, tensors)
        writing.settings(new / ADAPTER_SETTINGS, settings)


def _with_exceptions(values: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    [(usual, _)] = collections.Counter(values.values()).most_common(1)
    return usual, {name: value for name, value in values.items() if value != usual}
