"""A model from a Hugging Face folder, with what its family says about keys and names."""
