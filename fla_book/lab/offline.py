"""Compiles a recorded launch for any GPU, on a machine that has none."""

import dataclasses
import re
import subprocess
import tempfile
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from fla_book.lab.miscompiles import miscompiles
from fla_book.runtime.ahead import specialise
from fla_book.runtime.compiler import compiler_workarounds
from fla_book.runtime.kernel import Launch


@dataclasses.dataclass(frozen=True)
class Architecture:
    target: GPUTarget
    # What one program may use. The compiler enforces neither: a kernel that needs more fails at its launch.
    shared_memory_limit: int  # bytes
    tensor_memory_limit: int = 0  # columns


ARCHITECTURES = {
    "sm80": Architecture(GPUTarget("cuda", 80, 32), 163 * 1024),
    "sm89": Architecture(GPUTarget("cuda", 89, 32), 99 * 1024),
    "sm90": Architecture(GPUTarget("cuda", 90, 32), 227 * 1024),
    "sm100": Architecture(GPUTarget("cuda", 100, 32), 227 * 1024, tensor_memory_limit=512),
    "sm120": Architecture(GPUTarget("cuda", 120, 32), 99 * 1024),
    "gfx942": Architecture(GPUTarget("hip", "gfx942", 64), 64 * 1024),
}


@dataclasses.dataclass(frozen=True)
class Resources:
    shared_bytes: int
    registers: int
    spilled_bytes: int


def variant(launch: Launch) -> str:
    """Equal for two launches exactly when they share one compiled kernel."""
    source, options = specialise(launch, ARCHITECTURES["sm90"].target)
    return f"{source.hash()} {options.hash()}"


def compile_for(launch: Launch, architecture: str) -> Any:
    source, options = specialise(launch, ARCHITECTURES[architecture].target)
    with compiler_workarounds():
        return triton.compile(source, target=ARCHITECTURES[architecture].target, options=vars(options))


def exceeded_limits(compiled: Any, architecture: str) -> list[str]:
    """Why the GPU would refuse to launch a compiled kernel. Empty if it fits."""
    gpu = ARCHITECTURES[architecture]
    shared_bytes = compiled.metadata.shared
    tensor_columns = getattr(compiled.metadata, "tmem_size", None) or 0  # AMD's compiler has no such field
    exceeded = []
    if shared_bytes > gpu.shared_memory_limit:
        exceeded.append(f"{shared_bytes} bytes of shared memory, of {gpu.shared_memory_limit}")
    if tensor_columns > gpu.tensor_memory_limit:
        exceeded.append(f"{tensor_columns} columns of tensor memory, of {gpu.tensor_memory_limit}")
    return exceeded


def _dump(compiled: Any, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, cubin.name], text=True)


def known_miscompiles(compiled: Any) -> list[str]:
    """The faults of `fla_book.lab.miscompiles` in a compiled kernel. To find none does not prove it right."""
    return miscompiles(_dump(compiled, "-sass")) if "wgmma" in compiled.asm.get("ptx", "") else []


def resources(compiled: Any) -> Resources:
    """What a compiled kernel needs: shared memory for each program, registers and spills for each thread."""
    if "amdgcn" in compiled.asm:
        report, fields = compiled.asm["amdgcn"], (".vgpr_count", ".private_segment_fixed_size")
    else:
        report, fields = _dump(compiled, "--dump-resource-usage"), ("REG", "STACK")
    registers, spilled = (int(re.findall(rf"{re.escape(field)}:\s*(\d+)", report)[0]) for field in fields)
    return Resources(compiled.metadata.shared, registers, spilled)
