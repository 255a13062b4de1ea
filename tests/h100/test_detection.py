"""Whether a build takes CUDA, with stand-ins for nvidia-smi and for an older nvcc."""

import os
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest

FFI = Path(__file__).parents[2] / "ffi"
NVCC = shutil.which("nvcc")
PROJECT = f"""
cmake_minimum_required(VERSION 3.25)
project(detection LANGUAGES NONE)
include("{FFI}/cuda.cmake")
message(STATUS "CUDA is ${{build_cuda}} for ${{CMAKE_CUDA_ARCHITECTURES}}")
if(build_cuda)
  add_library(kernel OBJECT "{FFI}/gpu/ops/self_test.cu")
  target_include_directories(kernel PRIVATE "{FFI}")
  set_target_properties(kernel PROPERTIES CUDA_STANDARD 20)
endif()
"""


@pytest.fixture
def build(tmp_path):
    """Builds and installs beside some GPUs, with an nvcc that refuses some flags."""

    def run(gpus, refused="no such flag", mode="AUTO"):
        refusal = f"echo 'nvcc fatal: unsupported {refused}' >&2; exit 1"
        no_driver = "echo 'NVML library 580.1 failed'; exit 9"
        scripts = {
            "nvidia-smi": f"printf '{gpus}'" if gpus else no_driver,
            "nvcc": f'case "$*" in *"{refused}"*) {refusal};; esac; exec {NVCC} "$@"',
        }
        for name, text in scripts.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
            (tmp_path / name).chmod(0o755)
        (tmp_path / "CMakeLists.txt").write_text(PROJECT)
        result = subprocess.run(
            f"cmake -S . -B out -G Ninja -DJAXOPS_CUDA={mode} && cmake --build out"
            " && cmake --install out --prefix site",
            shell=True,
            cwd=tmp_path,
            env={"PATH": f"{tmp_path}:{os.environ['PATH']}"},
            capture_output=True,
            text=True,
        )
        return result.returncode, " ".join((result.stdout + result.stderr).split())

    return run


def test_it_builds_for_the_gpus_that_there_are(build, tmp_path):
    status, log = build("9.0\n12.0\n9.0\n")
    assert status == 0 and "CUDA is ON for 90-real;120-real" in log
    assert not (tmp_path / "site/jaxops/_cuda.py").exists()


@pytest.mark.parametrize("refused", ["c++20", "compute_120", "-"])
def test_an_nvcc_too_old_for_the_code_or_the_card_leaves_a_cpu_build(build, tmp_path, refused):
    status, log = build("12.0\n", refused)
    assert status == 0 and "CUDA is OFF" in log
    assert "Building for the CPU only" in log
    assert refused == "-" or f"unsupported {refused}" in log  # With "-", it compiles nothing.
    with pytest.raises(ImportError, match=r"not built, since .*nvcc cannot compile .* for 120"):
        runpy.run_path(str(tmp_path / "site/jaxops/_cuda.py"))


def test_it_fails_if_cuda_was_asked_for(build):
    status, log = build("12.0\n", "compute_120", mode="ON")
    assert status != 0 and "unsupported compute_120" in log


@pytest.mark.parametrize(("gpus", "warns"), [("", False), ("9.0\n7.5\n", True)])
def test_no_gpu_or_an_old_one_leaves_a_cpu_build(build, gpus, warns):
    status, log = build(gpus)
    assert status == 0 and "CUDA is OFF" in log
    assert ("compute capability 8.0" in log) == warns
