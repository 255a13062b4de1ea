"""Speculative decoding: a drafter proposes tokens, and the target checks them in one pass."""

from jaxops._generation.speculation.speculator import LONGEST_PASS, create, longest_draft

__all__ = ["LONGEST_PASS", "create", "longest_draft"]
