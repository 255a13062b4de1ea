"""Times jaxops beside its peers: `python -m bench [names]`."""
