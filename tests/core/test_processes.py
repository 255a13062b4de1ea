"""What only a fresh process shows: importing, the environment, broken modules, the disk cache."""

import os
import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import sys, warnings
import jax, numpy as np
x = np.arange(8 * 4096, dtype=np.float32).reshape(8, 4096)
"""


def run(code, **variables):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | variables
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout.splitlines()


def test_importing_changes_no_setting_starts_no_backend_and_needs_no_extra():
    output = run("""
        sys.modules.update(dict.fromkeys(["tokenizers", "safetensors", "jinja2", "gguf", "rich"]))
        before = dict(jax.config.values)
        from jaxops import *
        import jaxops
        print(before == jax.config.values)
        jax.config.update("jax_num_cpu_devices", 3)  # Refused once a backend runs.
        try:
            jaxops.load
        except ImportError as error:
            print(error)
        import jaxops._cli  # `--help` and `info` need no extra, and do not wait for the models.
        print("jaxops._models" in sys.modules)
    """)
    assert output[::2] == ["True", "False"]
    assert output[1].endswith("install jaxops with its `models` extra")


def test_the_environment_sets_the_defaults():
    code = "import jaxops; print(*map(jaxops.info().get, ['implementation', 'threads', 'isa']))"
    settings = {"JAXOPS_IMPLEMENTATION": "xla", "JAXOPS_THREADS": "5", "JAXOPS_ISA": "portable"}
    assert run(code, **settings) == ["xla 5 portable"]
    with pytest.raises(AssertionError, match=r"ValueError: bad .*JAXOPS_THREADS.*'many'"):
        run(code, JAXOPS_THREADS="many")


def test_a_handler_that_is_missing_at_the_call_gives_plain_jax_and_the_reason():
    output = run("""
        import jaxops
        jax.ffi.register_ffi_target = lambda *arguments, **keywords: None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            print(jaxops.top_k(x, 2)[1][0], jaxops.top_k(-x, 2)[1][0])
        print(len(caught), repr(str(caught[0].message)))
        print(jaxops.info()["kernels"]["cpu"], repr(jaxops.info()["missing"]["cpu"]))
        try:
            jaxops.top_k(x, 2, implementation="native")
        except ValueError as error:
            print(repr(str(error)))
    """)
    assert output[0] == "[4095 4094] [0 1]"
    assert output[1].startswith("1 ") and output[2].startswith("[] ")
    assert all("the cpu module does not work with jax" in line for line in output[1:4])


def test_a_second_process_finds_sharded_programs_in_the_compile_cache(tmp_path):
    code = """
        import jaxops
        from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
        hits = []
        jax.monitoring.register_event_listener(lambda name, **_: hits.append("cache_hits" in name))
        def first_column(x):
            return jaxops.top_k(x, 5)[1][:, 0]
        for kind in AxisType.Explicit, AxisType.Auto:
            # JAX keeps an address in the key of an Auto mesh's program, unless told not to.
            flag = "jax_remove_custom_partitioning_ptr_from_cache_key"
            jax.config.update(flag, kind == AxisType.Auto)
            rows = jax.device_put(x, NamedSharding(jax.make_mesh((4,), "a", (kind,)), P("a")))
            lowered = jax.jit(first_column).lower(rows)
            hits.clear()
            program = lowered.compile()
            assert "jaxops_top_k" in program.as_text() and "all-gather" not in program.as_text()
            assert program(rows).sharding.shard_shape((8,)) == (2,)
            print(sum(hits), *set(program(rows).tolist()))
    """
    settings = {
        "JAX_NUM_CPU_DEVICES": "4",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES": "-1",
    }
    assert run(code, **settings) == ["0 4095"] * 2
    entries = set(tmp_path.iterdir())
    assert run(code, **settings) == ["1 4095"] * 2
    assert set(tmp_path.iterdir()) == entries


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity")
def test_the_default_thread_count_respects_affinity():
    code = """
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import jaxops
        print(jaxops.info()["threads"])
    """
    assert run(code) == ["1"]
