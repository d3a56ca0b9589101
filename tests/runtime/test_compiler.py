"""The workarounds for Triton's LLVM."""

import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton._C.libtriton import llvm
from triton.backends.nvidia.compiler import CUDABackend

from fla_book import chunk_rwkv7
from fla_book.lab.offline import ARCHITECTURES, compile_for
from fla_book.runtime import compiler, jit, recorded_launches
from fla_book.runtime.ahead import compile_together
from fla_book.runtime.compiler import compiler_workarounds, with_even_sums, without_overflow_flags


def test_only_vector_shifts_and_products_lose_their_flags():
    assert without_overflow_flags("%2 = shl nuw nsw <2 x i32> %1, %0") == "%2 = shl <2 x i32> %1, %0"
    assert without_overflow_flags("%2 = mul nsw <4 x i32> %1, %0") == "%2 = mul <4 x i32> %1, %0"
    assert without_overflow_flags("%2 = shl nuw nsw i32 %1, 4") == "%2 = shl nuw nsw i32 %1, 4"


SWAPPED_PRODUCT = "mul.f32 %r3, %r1, %r2;\nshfl.sync.bfly.b32 %r4, %r3, 16, 31, -1;\n"


def test_a_product_is_rounded_before_another_threads_is_added():
    rewritten = with_even_sums(SWAPPED_PRODUCT + "fma.rn.f32 %r5, %r1, %r2, %r4;")
    assert rewritten == SWAPPED_PRODUCT + "{ .reg .f32 own; mul.rn.f32 own, %r1, %r2; add.rn.f32 %r5, own, %r4; }"


@pytest.mark.parametrize(
    "ptx",
    [
        SWAPPED_PRODUCT + "fma.rn.f32 %r5, %r1, %r2, %r3;",
        SWAPPED_PRODUCT + "fma.rn.f32 %r5, %r1, %r2, %r40;",
        SWAPPED_PRODUCT.replace("mul", "add") + "fma.rn.f32 %r5, %r1, %r2, %r4;",
    ],
)
def test_other_products_stay_fused(ptx):
    assert with_even_sums(ptx) == ptx


def test_other_libraries_get_the_stock_compiler():
    stock = CUDABackend.make_ptx
    with pytest.raises(ZeroDivisionError), compiler_workarounds():
        raise ZeroDivisionError
    assert CUDABackend.make_ptx is stock


def test_a_kernel_that_is_compiled_in_the_background_gets_the_workarounds(monkeypatch, tmp_path):
    @jit
    def zero_kernel(ptr):
        tl.store(ptr, 0.0)

    gpu = mock.Mock(get_current_target=lambda: ARCHITECTURES["sm90"].target)
    monkeypatch.setattr(type(triton.runtime.driver), "active", gpu)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "with_even_sums", workaround := mock.Mock(wraps=with_even_sums))
    with ThreadPoolExecutor(1) as thread, triton.AsyncCompileMode(thread):
        triton.JITFunction.run(zero_kernel, torch.empty(1), grid=(1,), warmup=True)
    workaround.assert_called_once()


@pytest.mark.parametrize("architecture", ["sm90", "gfx942"])
def test_multiply_adds_are_fused_whatever_tritons_default(architecture, monkeypatch):
    @jit
    def zero_kernel(ptr):
        tl.store(ptr, 0.0)

    gpu = mock.Mock(get_current_target=lambda: ARCHITECTURES[architecture].target)
    monkeypatch.setattr(type(triton.runtime.driver), "active", gpu)
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    for module in (triton, triton.compiler):
        monkeypatch.setattr(module, "compile", mock.Mock())
    with recorded_launches() as launches:
        zero_kernel[(1,)](torch.empty(1))
    compile_for(launches[0], architecture)
    compile_together(launches)
    for options in ({}, {}, {"enable_fp_fusion": False}, {}):  # a repeated launch is found in memory
        triton.JITFunction.run(zero_kernel, torch.empty(1), grid=(1,), warmup=True, **options)
    compilations = triton.compile.call_args_list + triton.compiler.compile.call_args_list
    assert [each.kwargs["options"]["enable_fp_fusion"] for each in compilations] == [True, True, True, False]


@pytest.mark.offline
def test_a_thread_number_does_not_overflow_into_an_index():
    """Left alone, Triton 3.6 multiplies it by 2**28 in 64 bits here, and half of each chunk's outputs are wrong."""
    with recorded_launches() as launches:
        chunk_rwkv7(*torch.empty(6, 1, 64, 3, 16, device="meta"))
    lines = compile_for(launches[0], "sm90").asm["ptx"].splitlines()
    assert [line for line in lines if "mul.wide" in line and str(2**28) in line] == []


# Only the second lane is read, so the first is free to overflow.
PADDED_PAIR = """
target triple = "nvptx64-nvidia-cuda"
define ptx_kernel void @pair_kernel(ptr addrspace(1) %out, i32 %a, i32 %b, i1 %is_wanted) {
  %first = insertelement <2 x i32> poison, i32 %a, i64 0
  %pair = insertelement <2 x i32> %first, i32 %b, i64 1
  %products = mul nuw nsw <2 x i32> %pair, <i32 268435457, i32 3>
  br i1 %is_wanted, label %write, label %end
write:
  %second = extractelement <2 x i32> %products, i64 1
  store i32 %second, ptr addrspace(1) %out
  br label %end
end:
  ret void
}
"""


@pytest.mark.parametrize("architecture", ["sm80", "sm90", "sm100"])
def test_lanes_are_widened_only_on_the_versions_that_get_the_workaround(architecture):
    """The back end is given LLVM's IR directly, so that this does not depend on what the vectoriser happens to do."""
    llvm.init_targets()
    target = ARCHITECTURES[architecture].target
    backend = CUDABackend(target)
    arguments = PADDED_PAIR, {}, backend.parse_options({"enable_fp_fusion": True}), target.arch
    assert ("mul.wide" in backend.make_ptx(*arguments)) == compiler.LANES_CAN_OVERFLOW
    with compiler_workarounds():
        assert "mul.wide" not in backend.make_ptx(*arguments)


@jit
def dot_kernel(a_ptr, b_ptr, out_ptr):
    lanes = tl.arange(0, 32)
    tl.store(out_ptr, tl.sum(tl.load(a_ptr + lanes) * tl.load(b_ptr + lanes)))


def arithmetic_of_a_dot(dtype):
    with recorded_launches() as launches:
        dot_kernel[(1,)](*torch.empty(3, 32, dtype=dtype, device="meta"))
    # The assembler fuses too, so its output is what counts.
    return set(re.findall(r"\b[FD](MUL|ADD|FMA)\b", compile_for(launches[0], "sm90").asm["sass"]))


@pytest.mark.offline
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_sum_with_one_product_in_each_thread_rounds_them_all(dtype):
    assert arithmetic_of_a_dot(dtype) == {"MUL", "ADD"}


@pytest.mark.offline
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_this_triton_needs_the_workaround_for_sums(dtype, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "with_even_sums", lambda ptx: ptx)
    assert "FMA" in arithmetic_of_a_dot(dtype)


@pytest.mark.offline
def test_narrow_float64_heads_compile_with_a_hint():
    """The hinted kernel crashes the assembler of Triton 3.6 at this size."""
    tokens = torch.empty(6, 1, 18, 2, 16, dtype=torch.float64, device="meta")
    with recorded_launches() as launches:
        chunk_rwkv7(*tokens, output_final_state=True, lower_bound=-0.61)
    (chain,) = launches
    assert compile_for(chain, "sm90").asm["cubin"]
