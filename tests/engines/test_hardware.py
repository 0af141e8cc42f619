"""CPU quotas, read from a mock /proc and /sys, and CPU features."""

import os

import pytest

from resift.engines import hardware

V1_MOUNT = "37 36 0:33 {} /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n"
V2_MOUNT = "42 36 0:38 {} /sys/fs/cgroup rw,relatime - cgroup2 cgroup2 rw\n"


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("cgroup", "mount_root", "quotas", "expected"),
    [
        ("/", "/", {"": 0.5}, 1),
        ("/", "/", {"": None}, 16),
        ("/slice/job", "/", {"slice/job": 2.5}, 3),
        ("/slice/job", "/", {"slice": 2, "slice/job": None}, 2),
        ("/slice/job", "/", {"": 8, "slice": 4, "slice/job": 6, "slice/other": 1}, 4),
        ("/slice/job", "/", {"slice/job": 64}, 16),
        ("/docker/abc", "/docker/abc", {"": 5}, 5),
        ("/docker/abc/job", "/docker/abc", {"": 5, "job": 2}, 2),
        ("/", "/docker/abc", {"": 5}, 5),
    ],
)
def test_cpu_count_respects_the_smallest_quota(
    tmp_path, monkeypatch, version, cgroup, mount_root, quotas, expected
):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    mount = (V1_MOUNT if version == 1 else V2_MOUNT).format(mount_root)
    files = {
        "proc/self/cgroup": f"3:cpuset:/slice/other\n{'1:cpu,cpuacct' if version == 1 else '0:'}:{cgroup}\n",
        "proc/self/mountinfo": f"20 1 8:1 / / rw - ext4 /dev/sda1 rw\n{mount}",
    }
    for path, cpu_count in quotas.items():
        quota = cpu_count and int(cpu_count * 100_000)
        if version == 1:
            files[f"sys/fs/cgroup/cpu,cpuacct/{path}/cpu.cfs_quota_us"] = f"{quota or -1}\n"
            files[f"sys/fs/cgroup/cpu,cpuacct/{path}/cpu.cfs_period_us"] = "100000\n"
        else:
            files[f"sys/fs/cgroup/{path}/cpu.max"] = f"{quota or 'max'} 100000\n"
    assert hardware.get_usable_cpu_count(tmp_path) == 16
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert hardware.get_usable_cpu_count(tmp_path) == expected


@pytest.mark.parametrize(
    ("flags", "cap", "expected"),
    [
        ("avx2", "", (False, False)),
        ("avx2 avx_vnni", "", (True, False)),
        ("avx512_vnni avx512_bf16", "", (True, True)),
        ("avx512_vnni avx512_bf16", "avx2", (False, False)),
        ("avx512_vnni avx512_bf16", "AVX512_CORE_VNNI", (True, False)),
        ("avx512_vnni avx512_bf16", "ALL", (True, True)),
    ],
)
def test_features_respect_the_isa_cap(monkeypatch, flags, cap, expected):
    monkeypatch.setattr(hardware, "read_cpu_flags", lambda: frozenset(flags.split()))
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", cap)
    assert (hardware.has_vnni(), hardware.has_native_bf16()) == expected
