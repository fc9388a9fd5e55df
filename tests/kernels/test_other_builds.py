"""The kernels without TensorFlow: under sanitizers at each vector width, and as NEON code."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from tests import deadlines
from tests.support import ROOT

pytestmark = pytest.mark.slow

DEFINITIONS = {"FLOAT32": [], "BFLOAT16": ["-DBFLOAT16", "-DBFLOAT16_PRODUCTS"]}
ARM_TOOLS = ("aarch64-linux-gnu-g++", "qemu-aarch64")


def output_of_check(folder, compiler, flags, cases, emulator=()):
    source, program = Path(__file__).with_name("check.cc"), folder / "check"
    common = ["-std=c++17", "-fopenmp", "-ffp-contract=fast", f"-I{ROOT}/ipu_train/kernels"]
    for command in (
        [compiler, *common, *flags, source, "-o", program],
        [*emulator, program, cases],
    ):
        result = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, timeout=deadlines.SECONDS
        )
        assert result.returncode == 0, result.stdout + result.stderr[-4000:]
    return result.stdout


@pytest.mark.parametrize(("lanes", "storage"), [(8, "FLOAT32"), (16, "BFLOAT16")])
def test_the_sanitizers_find_nothing(tmp_path, lanes, storage, monkeypatch):
    """The blocking of AVX2 and of AVX-512, in whatever instructions this CPU has.

    The products in bfloat16 and int8 are emulated, so any CPU tests them.
    """
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")  # That needs ptrace.
    flags = ["-Og", "-march=native", f"-DLANES={lanes}", *DEFINITIONS[storage]]
    flags += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    # The sanitizer does not see masked loads and stores.
    flags += ["-mno-avx512bw"] * (platform.machine() == "x86_64")
    assert (
        output_of_check(tmp_path, "c++", flags, 120) == f"120 cases agree in vectors of {lanes}.\n"
    )


@pytest.mark.skipif(
    not all(map(shutil.which, ARM_TOOLS)), reason="needs qemu-user and g++-aarch64-linux-gnu"
)
@pytest.mark.parametrize("storage", DEFINITIONS)
def test_the_neon_build_under_emulation(tmp_path, storage):
    compiler, emulator = ARM_TOOLS
    # Each of the seven activations comes twice.
    output = output_of_check(tmp_path, compiler, ["-O1", "-static", f"-D{storage}"], 14, [emulator])
    assert output == "14 cases agree in vectors of 4.\n"
