"""What this machine offers, found without importing a heavy library."""

import ctypes
import math
import mmap
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

_ISAS_WITHOUT_VNNI = ("SSE41", "AVX", "AVX2", "AVX512_CORE")
_ISAS_WITHOUT_HALF_PRECISION = (*_ISAS_WITHOUT_VNNI, "AVX2_VNNI", "AVX2_VNNI_2", "AVX512_CORE_VNNI")


def get_usable_cpu_count(root: Path = Path("/")) -> int:
    """The CPUs that this process may run on, within the quota of its cgroup and of every ancestor."""
    count = os.process_cpu_count() or 1
    for directory in _list_cpu_cgroups(root):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # The other cgroup version, or the quota is "max".
                quota, period = map(int, " ".join((directory / file).read_text() for file in files).split())
                if quota > 0:
                    count = min(count, math.ceil(quota / period))
    return count


def _list_cpu_cgroups(root: Path) -> Iterator[Path]:
    """The directories of this process's cgroup and its ancestors, in each hierarchy that can limit CPU."""
    try:
        memberships = os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()
        mounts = os.fsdecode((root / "proc/self/mountinfo").read_bytes()).splitlines()
    except OSError:
        return
    # A line is ID:CONTROLLERS:PATH. Version 2 has the empty string as its only controller.
    cgroups = {
        controller: Path(path)
        for _, controllers, path in (line.split(":", 2) for line in memberships)
        for controller in controllers.split(",")
    }
    for line in mounts:
        mount, _, source = line.partition(" - ")
        filesystem = source.partition(" ")[0]
        if filesystem == "cgroup2":
            cgroup = cgroups.get("")
        elif filesystem == "cgroup" and "cpu" in source.rpartition(" ")[2].split(","):
            cgroup = cgroups.get("cpu")
        else:
            continue
        mount_root, mount_point = mount.split()[3:5]
        # In a container, the mount shows only a subtree of the hierarchy.
        relative = cgroup.relative_to(mount_root) if cgroup and cgroup.is_relative_to(mount_root) else Path()
        for path in (relative, *relative.parents):
            yield root / mount_point.lstrip("/") / path


def describe_cpu() -> list[str]:
    """Whatever decides which kernels run: the CPU's features and any cap on them."""
    return [platform.machine(), _get_isa_cap(), *sorted(read_cpu_flags())]


def read_cpu_flags() -> frozenset[str]:
    """The CPU's features, under Linux's names. Empty on other systems."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        flags = next((line for line in lines if line.startswith(("flags", "Features"))), "")
        return frozenset(flags.partition(":")[2].split())
    return frozenset()


def has_amx() -> bool:
    """Whether oneDNN can use the AMX int8 instructions."""
    return "amx_int8" in read_cpu_flags() and (not _get_isa_cap() or "AMX" in _get_isa_cap())


def has_arm_dot_product() -> bool:
    """Every Apple ARM CPU has it."""
    return "asimddp" in read_cpu_flags() or (sys.platform, platform.machine()) == ("darwin", "arm64")


def has_vnni() -> bool:
    """Whether oneDNN can use int8 dot-product instructions."""
    return bool(read_cpu_flags() & {"avx512_vnni", "avx_vnni"}) and _get_isa_cap() not in _ISAS_WITHOUT_VNNI


def has_native_bf16() -> bool:
    """Whether oneDNN can use bf16 instructions. Emulated bf16 is slower than fp32."""
    return bool(read_cpu_flags() & {"avx512_bf16", "amx_bf16", "bf16"}) and allows_half_precision()


def allows_half_precision() -> bool:
    """False if ONEDNN_MAX_CPU_ISA excludes the bf16 and fp16 instructions."""
    return _get_isa_cap() not in _ISAS_WITHOUT_HALF_PRECISION


def _get_isa_cap() -> str:
    return (os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "").upper()


def allows_executable_memory() -> bool:
    """False under a policy such as systemd's MemoryDenyWriteExecute, which rules out generated kernels."""
    if sys.platform != "linux":
        return True
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) as page:
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
        return not ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC)


def may_have_gpu() -> bool:
    """Whether PyTorch is installed beside a GPU driver. Only then is it worth seconds to import and ask."""
    if find_spec("torch") is None:
        return False
    if sys.platform == "darwin":
        return platform.machine() == "arm64"
    with suppress(OSError):
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        return True
    return Path("/dev/kfd").exists()  # ROCm
