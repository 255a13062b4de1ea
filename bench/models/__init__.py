"""What the benchmarks of whole models share: their files, and their work."""
