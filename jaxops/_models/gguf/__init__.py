"""Reads and writes GGUF, the file format of llama.cpp."""

from jaxops._models.gguf.reader import read

__all__ = ["read"]
