"""Model families, a file for each. Nothing outside this folder names one."""

import abc
import functools
import importlib
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from jaxops._models.blocks import RMSNorm
from jaxops._models.decoder import Config
from jaxops._models.gguf.description import Description
from jaxops._models.gguf.keys import GgufKeys
from jaxops._models.huggingface.description import JsonDescription
from jaxops._models.huggingface.keys import JsonKeys
from jaxops._models.parameters import Parameter


class Family(abc.ABC):
    """How a kind of model is written down, in both formats. Every subclass here is found.

    Attributes:
        model_types: Its names in `config.json`.
        architectures: Its names in GGUF, of which the first is written. They are not inherited.
        class_name: That of transformers' model of its text.
        defaults: What transformers takes for a key that `config.json` leaves out.
        activations: The values of `hidden_act` that it implements.
        json_limits: Keys that would change the result and are not implemented, with the values
            that do nothing. Here are those that transformers or the converter reads for any family.
        gguf_limits: Likewise, of llama.cpp.
        layers: What may precede a layer's number in Hugging Face's names.
        names: Hugging Face's spellings of each GGUF tensor, with spaces between them. `*` stands
            for "weight" or "bias", and `{}` for the number of an expert.
        spare: Matches the names, in either format, of tensors that a model may have and not use.
        not_linear: The matrices that PEFT does not take for linear layers, or refuses to adapt.
        transposes_experts: Whether safetensors have their matrices of floats as [in, out].
        module_beside_images: What `AutoModelForCausalLM` calls the decoder, given a `text_config`.
        has_rope_tensors: Whether llama.cpp reads divisors of RoPE's frequencies for it.
        reorders_heads: Whether GGUF moves the rows of queries and keys, to turn neighbours in RoPE.
        has_old_nvfp4: Whether every llama.cpp that reads NVFP4 applies its global scales.
    """

    model_types: ClassVar[Sequence[str]]
    architectures: ClassVar[Sequence[str]]
    class_name: ClassVar[str]
    defaults: ClassVar[Mapping[str, Any]]
    activations: ClassVar[Sequence[str]] = ("silu", "swish")
    json_limits: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "is_causal": (True,),
        "use_bidirectional_attention": (False,),
        "attention_chunk_size": (),
        "kv_sharing_modes": (),
        "per_layer_config": ({},),
        "transformers_weights": (),
    }
    gguf_limits: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "attention.causal": (True,),
        "classifier_free_guidance": (False,),
        "expert_group_count": (0, 1),
        "nextn_predict_layers": (0,),
    }
    layers: ClassVar[str] = "model.layers"
    names: ClassVar[Mapping[str, str]]
    spare: ClassVar[str] = "(?!)"
    not_linear: ClassVar[Sequence[str]] = ("ffn_gate_inp.weight",)
    transposes_experts: ClassVar[bool] = False
    module_beside_images: ClassVar[str] = "model"
    has_rope_tensors: ClassVar[bool] = True
    reorders_heads: ClassVar[bool] = True
    has_old_nvfp4: ClassVar[bool] = True

    @abc.abstractmethod
    def from_json(self, keys: JsonKeys) -> Config: ...

    @abc.abstractmethod
    def from_gguf(self, keys: GgufKeys) -> Config: ...

    def to_gguf(self, file: Description) -> None:
        """Adds what `from_gguf` reads beyond the shared keys, or refuses."""
        file.keep_within_windows()

    def to_json(self, file: JsonDescription) -> None:
        """Adds what `from_json` reads beyond the shared keys."""
        return

    def in_transformers(self, config: Config) -> "Family":
        """The family that holds this model there, since GGUF has one name for several."""
        return self

    def order(self, config: Config, parameter: Parameter) -> tuple[int, np.ndarray] | None:
        """If safetensors have another order than ours: an axis, -1 or -2, and indices into it."""
        return None

    def is_70b(self, layers: int, heads_per_kv_head: int) -> bool:
        """As llama.cpp guesses it, to give such a model's values more bits."""
        return False


def without(table: Mapping[str, Any], *beginnings: str) -> dict[str, Any]:
    return {key: value for key, value in table.items() if not key.startswith(beginnings)}


def with_one_added(config: Config) -> Config:
    """To the weights of the norms around each block, of the heads' norms and of the last."""

    def changed(holder: Any) -> Any:
        norms = {name: x for name, x in vars(holder).items() if isinstance(x, RMSNorm)}
        return replace(holder, **{name: replace(x, adds_one=True) for name, x in norms.items()})

    layers = tuple(tuple(map(changed, layer)) for layer in config.layers)
    return replace(changed(config), layers=layers)


def expert_names(module: str, maps: str = "gate_proj up_proj down_proj") -> dict[str, str]:
    """Each expert has `maps` of its own, or as transformers 5 holds them, they are stacked."""
    gate, up, down = (f"{module}.{{}}.{name}.*" for name in maps.split())
    return {
        "ffn_gate_up_exps": f"{module}.gate_up_proj",
        "ffn_gate_exps": gate,
        "ffn_up_exps": f"{up} {module}.up_proj",
        "ffn_down_exps": f"{down} {module}.down_proj",
    }


def of_model_type(name: str) -> Family:
    return _find("model_types", name)


def in_transformers(config: Config) -> Family:
    return of_model_type(config.model_type).in_transformers(config)


def of_architecture(name: str) -> Family:
    return _find("architectures", name)


def _find(kind: str, name: str) -> Family:
    _import_all()
    classes = reversed(list(_descendants(Family)))  # Of two with one name, the parent wins.
    known = {each: cls for cls in classes for each in vars(cls).get(kind, ())}
    if name not in known:
        raise ValueError(
            f"the architecture {name!r:.80} is not supported; these are: {', '.join(sorted(known))}"
        )
    return known[name]()


def _descendants(cls: Any) -> Iterator[Any]:
    for child in cls.__subclasses__():
        yield from (child, *_descendants(child))


@functools.cache
def _import_all() -> None:
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        importlib.import_module(module.name)
