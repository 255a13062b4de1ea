"""What the GPU kernels can do, and where they are the default."""
