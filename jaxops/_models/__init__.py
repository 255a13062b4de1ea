"""Language models: blocks, one decoder, the families that fill it, and their files."""

from jaxops._models.adapters.lora import LoRA
from jaxops._models.cache import Cache
from jaxops._models.loading import load
from jaxops._models.model import Model

__all__ = ["Cache", "LoRA", "Model", "load"]
