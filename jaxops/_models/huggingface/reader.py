"""Makes a model's source of a folder's settings and safetensors files."""

import dataclasses
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from jaxops._files import tensors
from jaxops._files.fields import Fields
from jaxops._files.huggingface import generation, layout, tokenizer
from jaxops._files.huggingface.checkpoint import Checkpoint
from jaxops._files.tensors import Tensor
from jaxops._models import families
from jaxops._models.decoder import Config
from jaxops._models.huggingface import names
from jaxops._models.huggingface.keys import JsonKeys
from jaxops._models.parameters import Parameter
from jaxops._models.source import Source, find_tensors

_FP4_METHODS = ("NVFP4", "W4A16_NVFP4", "nvfp4-pack-quantized", "mxfp4")
# RoPE's table follows from the config, and activations and caches are not quantised with the rest.
_NOT_NEEDED = rf"(inv_freq|input_scale|input_global_scale|k_scale|v_scale)$|{names.NOT_TEXT}"


def read(folder: Path) -> Source:
    config, checkpoint = read_config(folder), Checkpoint(folder)
    family = families.of_model_type(config.model_type)
    finder = _Finder(family, config, checkpoint)
    if config.tied and finder.has_own_head(config.declared.embedding):
        config = dataclasses.replace(config, tied=False)
    found = find_tensors(config, finder.find, finder.is_whole)
    is_spare = re.compile(f"{_NOT_NEEDED}|{family.spare}").search
    if unused := [name for name in checkpoint.unused if not is_spare(name)]:
        warnings.warn(
            f"config.json has no place for {len(unused)} of the tensors, such as "
            f"{min(unused)!r:.80}; the model runs without them",
            stacklevel=1,
        )
    if vocabulary := tokenizer.read(folder):
        ends = [*config.end_tokens, *generation.spelled_ends(folder, vocabulary)]
        config = dataclasses.replace(config, end_tokens=tuple(dict.fromkeys(ends)))
    return Source(config, found, lambda: vocabulary)


def read_config(folder: Path) -> Config:
    for name, problem in layout.REFUSED.items():
        if (folder / name).exists():
            raise ValueError(f"{folder} has {name}: {problem}")
    fields = Fields.read(folder / "config.json")
    _check_quantization(fields, Fields.read(folder / "hf_quant_config.json", optional=True))
    config, keys = config_of(fields)
    return dataclasses.replace(config, **generation.listed_tokens(folder, keys))


def config_of(fields: Fields) -> tuple[Config, JsonKeys]:
    family = families.of_model_type(fields.text("model_type"))
    # Defaults stand in for absent keys only: a null can mean "off".
    values = {**family.defaults, **_of_text(fields), "model_type": family.model_types[0]}
    keys = JsonKeys(values, fields.origin)
    if keys.get("hidden_act", family.activations[0]) not in family.activations:
        keys.refuse("hidden_act", family.activations[0])
    for key, harmless in family.json_limits.items():
        keys.expect(key, *harmless)
    module = family.module_beside_images if fields.get("text_config") else Config.module
    return dataclasses.replace(family.from_json(keys), module=module), keys


def _of_text(fields: Fields) -> dict[str, Any]:
    """A model that also takes images or sound has most settings of its text in a section."""
    text = fields.section("text_config").values
    if not text:
        return fields.values
    return text | {
        key: x for key in ("tie_word_embeddings", "eos_token_id") if (x := fields.get(key))
    }


def _check_quantization(fields: Fields, modelopt: Fields) -> None:
    """Only NVFP4 and MXFP4 are supported. Each tensor shows for itself whether it is in one."""
    for section in (fields.section("quantization_config"), modelopt.section("quantization")):
        method = section.get("quant_algo") or section.get("format") or section.get("quant_method")
        if section.values and method not in _FP4_METHODS:
            raise ValueError(f"checkpoints quantised with {method!r:.80} are not supported")
        if section.get("transform_config"):
            section.refuse("transform_config", "empty")


@dataclasses.dataclass(frozen=True)
class _Finder:
    family: families.Family
    config: Config
    checkpoint: Checkpoint

    def _spellings(self, parameter: Parameter) -> list[str]:
        return names.spellings(self.family, parameter)

    def _stored(self, parameter: Parameter) -> list[str]:
        every = names.with_prefixes(self._spellings(parameter))
        return [name for name in every if self.checkpoint.has(name.format(0))]

    def is_whole(self, whole: Parameter) -> bool:
        return bool(self._spellings(whole)) and not self._stored(whole.parts[0])

    def has_own_head(self, table: Parameter) -> bool:
        """Whether a head is stored that is not the table. Then transformers too ignores the tie."""
        if not self._stored(head := dataclasses.replace(table, name="output.weight")):
            return False
        a, b = self.find(table), self.find(head)
        return any(not np.array_equal(a.data(rows), b.data(rows)) for rows in b.chunks())

    def find(self, parameter: Parameter) -> Tensor:
        name, shape = [*self._stored(parameter), *self._spellings(parameter)][0], parameter.shape
        if "{}" in name:  # Quantisers store each expert apart, since each has its own global scale.
            experts = [self.checkpoint.tensor(name.format(i), shape[1:]) for i in range(shape[0])]
            if len({expert.kind for expert in experts}) > 1:
                raise ValueError(f"the tensors {name.format('*')} must all be of one type")
            return tensors.stack(experts)
        is_transposed = self.family.transposes_experts and len(shape) == 3
        tensor = self.checkpoint.tensor(name, shape, is_transposed=is_transposed)
        if order := self.family.order(self.config, parameter):
            tensor = (tensors.take_columns if order[0] == -1 else tensors.take)(tensor, order[1])
        return dataclasses.replace(tensor, shape=parameter.gguf_shape or shape)
