from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxops
from jaxops import _cpu
from tests.support import assert_same_bits, normal


def test_callers_on_many_threads_and_devices_share_the_pool():
    weight = jaxops.quantize(normal(1, 1024, 256), "q8_0")

    @jax.jit
    def best(x, weight):
        return jaxops.top_k(jaxops.linear(x, weight), 7)

    inputs = [normal(seed, 24, 256) for seed in range(8)]
    devices = jax.devices()[:2]
    with jaxops.options(threads=1):
        expected = [best(x, weight) for x in inputs]

    def work(index):
        arguments = jax.device_put((inputs[index], weight), devices[index % len(devices)])
        with jaxops.options(threads=16):
            return [jax.tree.map(np.asarray, best(*arguments)) for _ in range(50)]

    with ThreadPoolExecutor(8) as pool:
        for results, wanted in zip(pool.map(work, range(8)), expected, strict=True):
            for result in results:
                jax.tree.map(assert_same_bits, result, wanted)


V2 = "30 25 0:26 {top} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "35 25 0:31 {top} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
    "36 25 0:32 {top} /sys/fs/cgroup/cpu,cpuacct rw master:9 - cgroup cgroup rw,cpu,cpuacct\n"
    "37 25 0:33 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
)


def lay_out_cgroups(root, version, own, top, quotas):
    """A process in the cgroup `own`, with `top` mounted. `quotas` are in CPUs, by folder."""
    escaped = top.replace("\\", r"\134").replace(" ", r"\040")
    files = {"proc/self/mountinfo": (V1 if version == 1 else V2).format(top=escaped)}
    if version == 1:
        files["proc/self/cgroup"] = f"5:cpuset:/other\n3:cpu,cpuacct:{own}\n0::/other\n"
    else:
        files["proc/self/cgroup"] = f"1:name=systemd:/other\n0::{own}\n"
    for folder, cpus in quotas.items():
        quota = cpus and round(cpus * 50_000)
        if version == 1:
            files[f"sys/fs/cgroup/cpu,cpuacct/{folder}/cpu.cfs_quota_us"] = f"{quota or -1}\n"
            files[f"sys/fs/cgroup/cpu,cpuacct/{folder}/cpu.cfs_period_us"] = "50000\n"
        else:
            files[f"sys/fs/cgroup/{folder}/cpu.max"] = f"{quota or 'max'} 50000\n"
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("own", "top", "quotas", "expected"),
    [
        pytest.param("/", "/", {"": 1}, 1, id="container"),
        pytest.param("/", "/", {"": None}, None, id="no quota"),
        pytest.param("/", "/", {"": 2}, 2, id="two"),
        pytest.param("/", "/", {"": 5000}, None, id="more than there are"),
        pytest.param("/", "/", {"": 1.9}, 1, id="rounded down"),
        pytest.param("/", "/", {"": 0.1}, 1, id="at least one"),
        pytest.param("/a/b:c", "/", {"a": 8, "a/b:c": 1}, 1, id="nested"),
        pytest.param("/a/b/c", "/", {"a": 1, "a/b": None, "a/b/c": 8}, 1, id="an ancestor's"),
        pytest.param("/a/b", "/", {"a/c": 1, "a/b/d": 1, "other": 1}, None, id="others'"),
        pytest.param("/docker/1", "/docker/1", {"": 1}, 1, id="only its own is mounted"),
        pytest.param(r"/a b\x2d/c", r"/a b\x2d", {"c": 1}, 1, id="below an escaped mount"),
        pytest.param("/docker/12", "/docker/1", {"": 1}, None, id="another's is mounted"),
        pytest.param("/../a", "/", {"": 1}, None, id="outside the namespace"),
    ],
)
def test_the_default_thread_count_keeps_to_quotas(tmp_path, version, own, top, quotas, expected):
    without_cgroups = _cpu.available_cpus_under(str(tmp_path))
    lay_out_cgroups(tmp_path, version, own, top, quotas)
    threads = _cpu.available_cpus_under(str(tmp_path))
    assert threads == min(expected or without_cgroups, without_cgroups)
