"""The code cache, the choice of a target, and the machine code of each real target."""

import ctypes
import os
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import Mock

import llvmlite.binding as llvm
import pytest

from resift.engines.native import program
from resift.engines.native.backend import NativeBackend
from resift.engines.native.codegen import compiler
from resift.engines.native.codegen.targets import TARGETS, select_target
from resift.engines.native.engine import NativeEngine
from resift.engines.native.kernels.linear import Linear
from resift.models.loading import load_model
from resift.models.options import ModelOptions

CPUS = {
    "avx512-vnni": ("x86_64-unknown-linux-gnu", "cascadelake", "vpdpbusd"),
    "avx-vnni": ("x86_64-unknown-linux-gnu", "alderlake", "vpdpbusd"),
    "avx2": ("x86_64-unknown-linux-gnu", "haswell", "vpmaddubsw"),
    "arm64-sdot": ("aarch64-unknown-linux-gnu", "neoverse-n1", "sdot"),
}
"""For each target: a triple, an early CPU that has its features, and its int8 dot-product instruction."""


@dataclass(frozen=True)
class StoreConstant:
    value: int

    def emit_body(self, builder, address, *_):
        builder.ir.store(builder.to_index(self.value).ir, builder.to_pointer(address).ir)


@pytest.fixture
def kernel_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("RESIFT_CACHE", str(tmp_path))
    return tmp_path / "kernels"


@pytest.fixture
def run_function(monkeypatch):
    """Loads and checks a function as a new process would. Returns whether it had to be compiled."""
    create_loader = compiler._get_loader.__wrapped__
    build_module = Mock(wraps=compiler.build_module)
    monkeypatch.setattr(compiler, "build_module", build_module)

    def load_and_call(value=7):
        build_module.reset_mock()
        loader = create_loader()
        monkeypatch.setattr(compiler, "_get_loader", lambda: loader)
        address = compiler._load_function.__wrapped__(StoreConstant(value), TARGETS[0])
        output = ctypes.c_int64()
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)(ctypes.addressof(output))
        assert output.value == value
        return build_module.called

    return load_and_call


DAMAGES = {
    "empty": lambda file: file.write_bytes(b""),
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:-40]),
    "one bit flipped": lambda file: file.write_bytes(flip_bit(file.read_bytes(), 100)),
    "group-writable": lambda file: file.chmod(0o664),
    "world-writable": lambda file: file.chmod(0o646),
}


def flip_bit(data, index):
    return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_or_shared_cache_file_is_compiled_again_once(kernel_directory, run_function, damage):
    assert [run_function(), run_function()] == [True, False]
    [file] = kernel_directory.iterdir()
    DAMAGES[damage](file)
    assert [run_function(), run_function()] == [True, False]
    assert list(kernel_directory.iterdir()) == [file]


def test_the_file_of_another_function_is_not_loaded(kernel_directory, run_function):
    run_function(1)
    [first] = kernel_directory.iterdir()
    run_function(2)
    [second] = set(kernel_directory.iterdir()) - {first}
    first.replace(second)
    assert run_function(2)


def test_a_permissive_umask_does_not_disable_the_cache(kernel_directory, run_function):
    previous_umask = os.umask(0)
    try:
        assert [run_function(), run_function()] == [True, False]
    finally:
        os.umask(previous_umask)


@pytest.mark.parametrize(("owner", "expected"), [(0, True), (1000, True), (1001, False)])
def test_only_files_of_this_user_or_root_are_trusted(monkeypatch, owner, expected):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert compiler._is_trusted(SimpleNamespace(st_uid=owner, st_mode=0o644)) is expected


def test_a_read_only_cache_is_read_and_not_written(kernel_directory, run_function, monkeypatch):
    run_function(1)
    monkeypatch.setattr(os, "access", lambda *_: False)  # File permissions do not apply to root.
    assert [run_function(1), run_function(2)] == [False, True]
    assert len(list(kernel_directory.iterdir())) == 1


def test_a_cache_that_cannot_be_created_is_optional(kernel_directory, run_function):
    kernel_directory.write_text("a file, not a directory")
    assert run_function()


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ("sse4.2 avx", None),
        ("avx2", None),
        ("neon", None),
        ("avx2 fma f16c", "avx2"),
        ("avx2 fma f16c avx512f avx512bw avx512vl", "avx2"),
        ("avx2 fma f16c avxvnni", "avx-vnni"),
        ("avx2 fma f16c avxvnni avx512f avx512bw avx512vl avx512vnni", "avx512-vnni"),
        ("neon dotprod", "arm64-sdot"),
    ],
)
def test_the_fastest_target_with_all_its_features_is_selected(features, expected):
    target = select_target({"avxvnni": False, "dotprod": False} | dict.fromkeys(features.split(), True))
    assert (target and target.name) == expected


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_each_target_compiles_a_model_to_its_dot_product_instruction(tiny_model, monkeypatch, target):
    model = load_model(ModelOptions(str(tiny_model)))
    int8 = next(NativeBackend("native", model, "cpu", 1).iterate_configs("int8"))
    functions = set()
    monkeypatch.setattr(program, "load_function", lambda function, _: functions.add(function) or 0)
    NativeEngine(model, int8, 1, target).compile_functions()

    triple, cpu, instruction = CPUS[target.name]
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, opt=3, jit=True)
    int8_linear_count = 0
    for function in functions:
        module = compiler.build_module(function, target, "kernel")
        compiler.optimize_module(module, machine)
        assembly = machine.emit_assembly(module)
        if isinstance(function, Linear) and function.layouts[0].data_type == "int8":
            assert instruction in assembly
            int8_linear_count += 1
    assert int8_linear_count >= 3
