"""Makes a model's source of a folder's settings and safetensors files."""

import dataclasses
import warnings
from pathlib import Path

import numpy as np

from jaxops._files import tensors
from jaxops._files.fields import Fields
from jaxops._files.huggingface import generation, layout, tokenizer
from jaxops._files.huggingface.checkpoint import Checkpoint
from jaxops._files.tensors import Tensor
from jaxops._models import families
from jaxops._models.decoder import Config
from jaxops._models.huggingface.keys import JsonKeys
from jaxops._models.parameters import Parameter, split_name
from jaxops._models.source import Source, find_tensors

# What transformers or llama.cpp's converter reads for any family, with the values that do nothing.
_NOT_IMPLEMENTED = {
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "attention_chunk_size": (),
    "kv_sharing_modes": (),
    "per_layer_config": ({},),
    "transformers_weights": (),
}
_NVFP4_METHODS = ("NVFP4", "W4A16_NVFP4", "nvfp4-pack-quantized")
# RoPE's table follows from the config, and activations and caches are not quantised with these.
_NOT_NEEDED = ("inv_freq", "input_scale", "input_global_scale", "k_scale", "v_scale")


def read(folder: Path) -> Source:
    config, checkpoint = read_config(folder), Checkpoint(folder)
    finder = _Finder(families.of_model_type(config.model_type), checkpoint)
    if config.tied and finder.has_own_head(config.declared.embedding):
        config = dataclasses.replace(config, tied=False)
    found = find_tensors(config, finder.find, finder.is_whole)
    if unused := [name for name in checkpoint.unused if not name.endswith(_NOT_NEEDED)]:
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
    family = families.of_model_type(fields.text("model_type"))
    _check_quantization(fields, Fields.read(folder / "hf_quant_config.json", optional=True))
    if fields.get("hidden_act", family.activations[0]) not in family.activations:
        fields.refuse("hidden_act", family.activations[0])
    for key, harmless in _NOT_IMPLEMENTED.items():
        fields.expect(key, *harmless)
    # Defaults stand in for absent keys only: a null can mean "off".
    values = {**family.defaults, **fields.values, "model_type": family.model_types[0]}
    keys = JsonKeys(values, fields.origin)
    return dataclasses.replace(family.from_json(keys), **generation.listed_tokens(folder, keys))


def _check_quantization(fields: Fields, modelopt: Fields) -> None:
    """Only NVFP4 is supported. Each tensor shows for itself whether it is in that format."""
    for section in (fields.section("quantization_config"), modelopt.section("quantization")):
        method = section.get("quant_algo") or section.get("format") or section.get("quant_method")
        if section.values and method not in _NVFP4_METHODS:
            raise ValueError(f"checkpoints quantised with {method!r:.80} are not supported")
        if section.get("transform_config"):
            section.refuse("transform_config", "empty")


@dataclasses.dataclass(frozen=True)
class _Finder:
    family: families.Family
    checkpoint: Checkpoint

    def _spellings(self, parameter: Parameter) -> list[str]:
        layer, leaf = split_name(parameter.name)
        stem, _, suffix = leaf.partition(".")
        prefix = "" if layer is None else f"{self.family.layers}.{layer}."
        return [prefix + x.replace("*", suffix) for x in self.family.names.get(stem, "").split()]

    def _stored(self, parameter: Parameter) -> list[str]:
        return [x for x in self._spellings(parameter) if self.checkpoint.has(x.format(0))]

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
        tensor = self.checkpoint.tensor(name, shape)
        tensor = dataclasses.replace(tensor, shape=parameter.gguf_shape or shape)
        return self.family.as_in_gguf(parameter.name, tensor)
