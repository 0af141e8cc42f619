"""Compiling a function to machine code, caching that on disk, and loading it."""

import functools
import hashlib
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from resift.cache import get_cache_directory, get_cache_home, mark_entry_used
from resift.engines.hardware import has_arm_dot_product
from resift.engines.native.codegen.simd import I64, Builder, Value
from resift.engines.native.codegen.targets import Target, select_target
from resift.fileio import atomic_write
from resift.hashing import stable_hash
from resift.version import __version__

ARGUMENT_COUNT = 9
"""Every generated function takes this many int64 arguments, and returns nothing."""
FUNCTION_TYPE = ir.FunctionType(ir.VoidType(), [I64] * ARGUMENT_COUNT)

_lock = threading.Lock()


class Function(Protocol):
    """Hashable, with a `repr` that states everything that the emitted code depends on."""

    def __hash__(self) -> int: ...

    def emit_body(self, builder: Builder, *arguments: Value) -> None: ...


@functools.cache
def find_host_target() -> Target | None:
    """None if the CPU has none of the instruction sets, or the process may not map executable memory."""
    try:
        llvm.check_jit_execution()
    except OSError:
        return None
    return select_target(_read_host_features())


def load_function(function: Function, target: Target) -> int:
    """The address of the compiled function. Code is never unloaded, so it outlives every caller."""
    with _lock:
        return _load_function(function, target)


def build_module(function: Function, target: Target, name: str) -> Any:
    module = ir.Module()
    definition = ir.Function(module, FUNCTION_TYPE, name)
    definition.attributes.add("nounwind")
    builder = Builder(target, definition)
    function.emit_body(builder, *(Value(builder, argument) for argument in definition.args))
    builder.ir.ret_void()
    return llvm.parse_assembly(str(module))


def optimize_module(module: Any, machine: Any) -> None:
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)


@functools.cache
def _load_function(function: Function, target: Target) -> int:
    key = stable_hash(describe_toolchain(), repr(function), repr(target))
    name = f"resift_{key}"

    def compile_object() -> bytes:
        machine = _create_host_machine()
        module = build_module(function, target, name)
        optimize_module(module, machine)
        return bytes(machine.emit_object(module))

    loader = _get_loader()
    loader.add_object_file(llvm.ObjectFileRef.from_data(_read_or_compile(f"{key}.kernel", compile_object)))
    loader.finalize_object()
    return int(loader.get_function_address(name))


def _read_or_compile(name: str, compile_object: Callable[[], bytes]) -> bytes:
    """A cache file is a digest of the name and the object code, followed by that code."""

    def compute_digest(code: bytes) -> bytes:
        return hashlib.sha256(name.encode() + code).digest()

    path = get_cache_home() / "kernels" / name
    with suppress(OSError), path.open("rb") as file:
        digest, code = file.read(32), file.read()
        if _is_trusted(os.fstat(file.fileno())) and digest == compute_digest(code):
            mark_entry_used(path)
            return code
    code = compile_object()
    with suppress(OSError), atomic_write(get_cache_directory("kernels") / name) as draft:
        draft.touch(mode=0o644)
        draft.write_bytes(compute_digest(code) + code)
    return code


def _is_trusted(status: os.stat_result) -> bool:
    """Code runs only from a file that no other user, except root, can have written."""
    return sys.platform == "win32" or (status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022)


@functools.cache
def describe_toolchain() -> str:
    """A hash of the generator's source and version, of LLVM's version and of the CPU."""
    package = Path(__file__).parents[1]
    sources = b"".join(file.read_bytes() for file in sorted(package.rglob("*.py")))
    cpu = llvm.get_process_triple(), llvm.get_host_cpu_name(), _read_host_features().flatten()
    return stable_hash(hashlib.sha256(sources).hexdigest(), __version__, llvmlite.__version__, cpu)


def _read_host_features() -> Any:
    features = llvm.FeatureMap()
    with suppress(RuntimeError):  # LLVM cannot detect them on some systems.
        features = llvm.get_host_cpu_features()
    if has_arm_dot_product():  # LLVM does not report this one.
        features["dotprod"] = True
    return features


def _create_host_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=_read_host_features().flatten(), opt=3, jit=True
    )


@functools.cache
def _get_loader() -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _create_host_machine())


if sys.platform != "win32":
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
