"""Low-rank adapters: the matrices that they change, their files, and their place in a model."""
