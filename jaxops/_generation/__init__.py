"""Text from a model: prompts in, sampled tokens out, whole or as they come."""

from jaxops._generation.api import Stream, generate, stream
from jaxops._generation.reply import Completion

__all__ = ["Completion", "Stream", "generate", "stream"]
