from tests.cuda import emulation

# These tests are of the CUDA kernels, so they need `-p tests.cuda.plugin`.
collect_ignore_glob = [] if emulation.installed() else ["test_*.py"]
