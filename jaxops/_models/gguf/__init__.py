"""A model in and out of a GGUF file, with what its family says about keys."""
