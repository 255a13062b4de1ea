"""Text from a model: requests join one batch, and their tokens come out whole or as they come."""
