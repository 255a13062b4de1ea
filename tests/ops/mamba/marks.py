import pytest

EVERY_TEST = [
    pytest.mark.same_kernels_on("avx512_vnni", "avx512_bf16"),
    pytest.mark.usefixtures("quick_compiles"),
]

# For logic that is the same at every vector width.
both_implementations = pytest.mark.parametrize("implementation", ["xla", "native"], indirect=True)
