"""Speculative decoding: a drafter proposes tokens, and the target checks them in one pass."""

from jaxops._engine.speculation.draft_model import ModelDrafter, check_vocabulary
from jaxops._engine.speculation.ngram import NgramDrafter
from jaxops._engine.speculation.speculator import Speculator

__all__ = ["ModelDrafter", "NgramDrafter", "Speculator", "check_vocabulary"]
