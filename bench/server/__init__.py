"""Measures and checks `jaxops serve` from outside, over loopback."""
