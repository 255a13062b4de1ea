"""Named tensors and vocabularies, in and out of files. Nothing here knows a model's layers."""
