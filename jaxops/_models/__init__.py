"""Language models: one decoder for every family, and the readers that fill it."""

from jaxops._models.cache import Cache
from jaxops._models.loading import load
from jaxops._models.model import Model

__all__ = ["Cache", "Model", "load"]
