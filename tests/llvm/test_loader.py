"""Compiling text for any CPU, and loading and freeing the code."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from jitgrad.cpu.targets import host_target
from jitgrad.engine.devices import target_named
from jitgrad.errors import CompilerError
from jitgrad.llvm import loader
from jitgrad.llvm.loader import Library, Processor, assembly, compile_object, module_text
from tests.cpu.kernels import linux_only, on_host, resident_bytes, run_script

SQUARE_PLUS_THREE = """
define void @kernel(ptr %data) nounwind {
  %x = load <32 x float>, ptr %data, align 4
  %y = call <32 x float> @llvm.fma.v32f32(<32 x float> %x, <32 x float> %x, <32 x float> splat (float 3.0))
  store <32 x float> %y, ptr %data, align 4
  ret void
}
"""


def giving(number):
    return f"define i64 @first() {{ ret i64 {number} }}\ndefine i64 @second() {{ ret i64 -{number} }}"


def load(text):
    return Library(compile_object(text, host_target()))


def call(library, name):
    return ctypes.CFUNCTYPE(ctypes.c_int64)(library.address(name))()


@pytest.mark.parametrize("name", ["cpu", "avx2", "avx512", "neon"])
def test_compiled_code_runs(name):
    library = Library(compile_object(SQUARE_PLUS_THREE, on_host(target_named(name))))
    data = np.arange(32, dtype=np.float32)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address("kernel"))(data.ctypes.data)
    np.testing.assert_array_equal(data, np.arange(32) ** 2 + 3)


def test_libraries_may_use_the_same_names_and_outlive_each_other():
    libraries = {number: load(giving(number)) for number in range(40)}
    assert all(call(library, "first") == number for number, library in libraries.items())
    libraries = {number: libraries[number] for number in (0, 17, 39)}
    for number, library in libraries.items():
        assert (call(library, "second"), call(library, "first")) == (-number, number)


def test_the_whole_module_names_its_target():
    text = module_text(giving(1), target_named("neon"))
    assert 'target triple = "aarch64' in text and 'target datalayout = "e-' in text and text.endswith(giving(1))


@pytest.mark.parametrize(
    ("name", "register", "count"), [("avx2", "%ymm", 4), ("avx512", "%zmm", 2), ("neon", ".4s", 8)]
)
def test_assembly_uses_the_targets_vectors(name, register, count):
    lines = assembly(SQUARE_PLUS_THREE, target_named(name)).splitlines()
    assert sum(register in line and ("vfmadd" in line or "fmla" in line) for line in lines) == count


@pytest.mark.parametrize("cpu", ["skylake-avx512", "icelake-server", "sapphirerapids", "znver4"])
def test_processors_that_prefer_narrow_vectors_still_get_wide_ones(cpu):
    text = assembly(SQUARE_PLUS_THREE, replace(target_named("avx512"), cpu=cpu))
    assert "%zmm" in text and "%ymm" not in text


def test_features_that_the_host_has_turned_off_stay_off(monkeypatch):
    target = replace(target_named("avx2"), cpu="cascadelake")
    host = Processor(target.triple, target.cpu, target.features, frozenset({"avx512f"}))
    monkeypatch.setattr(loader, "host_processor", lambda: host)
    assert "%zmm" not in assembly(SQUARE_PLUS_THREE, target)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("nonsense", "expected instruction"),
        ("%a = add i64 %b, 1\n%b = add i64 1, 1", "does not dominate"),
        ("call void @llvm.misspelt()", "unknown intrinsic"),
    ],
)
def test_bad_text_is_a_compiler_error(body, message):
    with pytest.raises(CompilerError, match=message):
        load(f"define void @kernel() {{\n{body}\nret void\n}}")


@pytest.mark.parametrize("object_bytes", [b"", b"not an object"])
def test_bad_object_code_is_a_compiler_error(object_bytes):
    with pytest.raises(CompilerError, match="load object code"):
        Library(object_bytes)


def test_a_missing_name_raises_and_spoils_nothing():
    library = load(giving(5))
    with pytest.raises(CompilerError, match="third"):
        library.address("third")
    assert call(library, "first") == 5


def test_an_unresolved_symbol_raises():
    library = load("declare void @nowhere()\ndefine void @kernel() {\ncall void @nowhere()\nret void\n}")
    with pytest.raises(CompilerError, match="link kernel"):
        library.address("kernel")


def is_executable(address):
    for span, permissions, *_ in map(str.split, Path("/proc/self/maps").read_text().splitlines()):
        start, end = (int(bound, 16) for bound in span.split("-"))
        if start <= address < end:
            return "x" in permissions
    return False


@linux_only
def test_code_is_freed_with_its_library():
    library = load(giving(1))
    address = library.address("first")
    assert is_executable(address)
    del library
    assert not is_executable(address)


@linux_only
def test_compiling_and_loading_leak_nothing():
    def churn(numbers):
        for number in numbers:
            table = ", ".join(f"i64 {number * 1000 + place}" for place in range(300))
            object_bytes = compile_object(f"@table = constant <300 x i64> <{table}>\n{giving(number)}", host_target())
            for _ in range(4):
                assert call(Library(object_bytes), "first") == number

    churn(range(20))
    before = resident_bytes()
    churn(range(20, 170))
    assert resident_bytes() - before < 1 << 20


def test_threads_compile_at_once():
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda number: call(load(giving(number)), "first"), range(40))) == list(range(40))


def test_forking_and_exiting_while_another_thread_compiles():
    run_script("""
        from tests.llvm.test_loader import call, giving, load

        def compile_forever():
            while True:
                call(load(giving(1)), "first")

        inherited = load(giving(2))
        threading.Thread(target=compile_forever, daemon=True).start()
        for _ in range(10):
            in_child(lambda: (call(load(giving(3)), "first"), call(inherited, "first")) == (3, 2))
    """)
