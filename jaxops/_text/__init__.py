"""Tokenizers, chat templates and streamed text. Nothing here knows JAX."""
