"""Model families, a file for each. Nothing outside this folder names one."""

import abc
import functools
import importlib
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from jaxops._files.tensors import Tensor
from jaxops._models.decoder import Config
from jaxops._models.gguf.description import Description
from jaxops._models.gguf.keys import GgufKeys
from jaxops._models.huggingface.keys import JsonKeys


class Family(abc.ABC):
    """How a kind of model is written down, in both formats. Every subclass here is found.

    Attributes:
        model_types: Its names in `config.json`.
        architectures: Its names in GGUF, of which the first is written. They are not inherited.
        defaults: What transformers takes for a key that `config.json` leaves out.
        activations: The values of `hidden_act` that it implements.
        layers: What precedes a layer's number in Hugging Face's names.
        names: Hugging Face's spellings of each GGUF tensor, with spaces between them. `*` stands
            for "weight" or "bias", and `{}` for the number of an expert.
        reorders_heads: Whether GGUF moves the rows of queries and keys, to turn neighbours in RoPE.
        has_old_nvfp4: Whether every llama.cpp that reads NVFP4 applies its global scales.
    """

    model_types: ClassVar[Sequence[str]]
    architectures: ClassVar[Sequence[str]]
    defaults: ClassVar[Mapping[str, Any]]
    activations: ClassVar[Sequence[str]] = ("silu", "swish")
    layers: ClassVar[str] = "model.layers"
    names: ClassVar[Mapping[str, str]]
    reorders_heads: ClassVar[bool] = True
    has_old_nvfp4: ClassVar[bool] = True

    @abc.abstractmethod
    def from_json(self, keys: JsonKeys) -> Config: ...

    @abc.abstractmethod
    def from_gguf(self, keys: GgufKeys) -> Config: ...

    def to_gguf(self, file: Description) -> None:  # noqa: B027
        """Adds what `from_gguf` reads beyond the shared keys, or refuses."""

    def as_in_gguf(self, name: str, tensor: Tensor) -> Tensor:
        """For a tensor whose values in a safetensors file are not GGUF's."""
        return tensor

    def is_70b(self, layers: int, heads_per_kv_head: int) -> bool:
        """As llama.cpp guesses it, to give such a model's values more bits."""
        return False


def of_model_type(name: str) -> Family:
    return _find("model_types", name)


def of_architecture(name: str) -> Family:
    return _find("architectures", name)


def _find(kind: str, name: str) -> Family:
    _import_all()
    known = {each: cls for cls in _descendants(Family) for each in vars(cls).get(kind, ())}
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
