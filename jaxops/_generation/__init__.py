"""Text from a model: prompts in, sampled tokens out, whole or as they come."""
