"""Benchmarks for NVIDIA GPUs: `python -m bench.gpu`."""
