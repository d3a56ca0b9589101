# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Debugging and profiling
#
# **Needs:** [Start here](01_start_here.py), and the row reduction of [The l2 norm](07_l2_norm.py).
#
# The kernels so far were right when you met them. Yours will not be, and a wrong kernel seldom crashes. It just returns
# other numbers. So this chapter plants faults in one small operator, and hunts them down. We get the values right
# first, on the CPU. Then we ask the compiler what the kernel needs, and last we ask a GPU where the time goes.

# %%
from typing import Any

import torch
import triton.language as tl
from IPython.display import Markdown
from torch import Tensor
from triton.compiler import CompilationError

from fla_book import lab
from fla_book.lab.offline import compile_for, resources
from fla_book.ops.layers.squared_relu import squared_relu_forward
from fla_book.runtime import jit, next_power_of_2, operator, recorded_launches

# %% [markdown]
# ## Reading a failed check
#
# Our operator *centres* each row of a matrix: $y = x - \langle x \rangle$, where $\langle x \rangle$ is the mean of the
# row's $K$ features. A program takes one row, in a tile of width `BK`. Here is a first draft.


# %%
@jit
def draft_kernel(x_ptr, y_ptr, K, BK: tl.constexpr):
    i = tl.arange(0, BK)
    at = tl.program_id(0).to(tl.int64) * K + i
    x = tl.load(x_ptr + at, mask=i < K)
    tl.store(y_ptr + at, x - tl.sum(x) / K, mask=i < K)


# %% [markdown]
# An output from `torch.empty` may still hold the right answer from an earlier run. So we take it from `lab.unwritten`,
# which fills it with a special NaN that `lab.assert_close` recognises. The tensors stay on the CPU, even if you have a
# GPU, so that the kernel is interpreted.


# %%
def check_centring(kernel, x, BK):
    rows, K = x.shape
    y = lab.unwritten(rows, K).cpu()
    kernel[(rows,)](x, y, K, BK)
    lab.assert_close(y, x - x.mean(1, keepdim=True), name="y")


with lab.rejected():
    check_centring(draft_kernel, torch.randn(3, 6), BK=4)

# %% [markdown]
# Read the count and the first index before you read any code. Six elements in three rows, beginning at column 4: each
# row lacks its last two. *Never written* means that no store reached them, so the arithmetic is not the suspect. Look
# at the grid, the tile and the store's mask. Here the tile is narrower than the row, so we widen it.

# %%
with lab.rejected():
    check_centring(draft_kernel, torch.randn(3, 6), BK=8)

# %% [markdown]
# Now the message says *NaN*, and not "never written". So the kernel made those itself, and we want to see where.
#
# ## Inside the interpreter
#
# An interpreted kernel is ordinary Python, so `print` works in it, and so does `breakpoint()`. Give it one row of
# numbers that you can add in your head.


# %%
@jit
def printing_kernel(x_ptr, K, BK: tl.constexpr):
    i = tl.arange(0, BK)
    x = tl.load(x_ptr + i, mask=i < K)
    print("x:", x, "sum:", tl.sum(x))


printing_kernel[(1,)](torch.arange(6.0), 6, BK=8)

# %% [markdown]
# The two masked places hold NaN, and the sum spreads it over the row. On a GPU they are unspecified, and often happen
# to be zero. The interpreter fills them with NaN, so that no kernel passes by that luck. The cure is `other=0`.
#
# Widen a `bfloat16` tile before you print it, or you will see its bits as integers. And take the `print` out again. On
# a GPU, use `tl.device_print("x", x)` and a tiny grid, since every thread prints.
#
# The mended kernel passes our check. So next we give it six columns of a wider matrix.


# %%
@jit
def centre_kernel(x_ptr, y_ptr, K, BK: tl.constexpr):
    i = tl.arange(0, BK)
    at = tl.program_id(0).to(tl.int64) * K + i
    x = tl.load(x_ptr + at, mask=i < K, other=0)
    tl.store(y_ptr + at, x - tl.sum(x) / K, mask=i < K)


check_centring(centre_kernel, torch.randn(3, 6), BK=8)
with lab.rejected():
    check_centring(centre_kernel, torch.randn(3, 10)[:, :6], BK=8)

# %% [markdown]
# Row 0 is right, and the others are wrong. So the formula is right, and the fault is in something that is multiplied by
# the row's number. The kernel takes rows to be $K$ elements apart, and in this view their *stride* is 10. The host
# forgot `contiguous()`. Most faults leave such a pattern:
#
# | What is wrong | Suspect |
# |---|---|
# | All but the first row, head or sequence | A stride, or an offset that was left out |
# | Only the last tile, or only sizes that the tile does not divide | A mask, or what the padding holds |
# | Everything after the first tile of a loop | The value that is carried from tile to tile |
# | Everything, by one factor | A scale that is missing, or applied twice |
# | Everything, by a few times the check's limit | A step that is rounded to 16 bits |
# | Different elements on each run | A [race](#What-the-interpreter-cannot-show), or memory that was never written |
#
# The interpreter also checks each address against the tensor that its pointer came from. Here is the same slip with an
# expanded row, whose stride is 0. The upstream gradient of `y.sum()` is expanded too, so this is no rare input.

# %%
with lab.rejected(IndexError):
    check_centring(centre_kernel, torch.randn(6).expand(3, 6), BK=8)

# %% [markdown]
# Without `lab.rejected`, a notebook also shows the kernel's line. But the interpreter knows only where a tensor begins
# and ends. It lets through a load from the wrong row of the right tensor, as we saw just before.
#
# ## A wrong gradient
#
# Let us add a gate $g$, of the same shape as $x$, so that $y = g\, (x - \langle x \rangle)$. Here is a backward kernel
# that looks plausible.


# %%
@jit
def gated_backward_kernel(x_ptr, g_ptr, dy_ptr, dx_ptr, dg_ptr, K, BK: tl.constexpr):
    i = tl.arange(0, BK)
    at = tl.program_id(0).to(tl.int64) * K + i
    x = tl.load(x_ptr + at, mask=i < K, other=0)
    g = tl.load(g_ptr + at, mask=i < K, other=0)
    dy = tl.load(dy_ptr + at, mask=i < K, other=0)
    tl.store(dx_ptr + at, g * (dy - tl.sum(dy) / K), mask=i < K)
    tl.store(dg_ptr + at, dy * (x - tl.sum(x) / K), mask=i < K)


# %% [markdown]
# The forward is `centre_kernel` times the gate, and we join the two to PyTorch. `on_rows` launches a program for each
# row, and remembers `contiguous()`.


# %%
def on_rows(kernel, *inputs, outputs=1):
    rows, K = inputs[0].shape
    results = tuple(inputs[0].new_empty(rows, K) for _ in range(outputs))
    kernel[(rows,)](*(each.contiguous() for each in inputs), *results, K, next_power_of_2(K))
    return results if outputs > 1 else results[0]


@operator
def gated(x: Tensor, g: Tensor) -> Tensor:
    return g * on_rows(centre_kernel, x)


@gated.backward(saving=["x", "g"])
def gated_gradients(call, dy):
    dx, dg = on_rows(gated_backward_kernel, call.x, call.g, dy, outputs=2)
    return {"x": dx, "g": dg}


def gated_ref(x, g):
    return g * (x - x.mean(1, keepdim=True))


# %% [markdown]
# **Ask which gradient.** A check stops at the first result that is wrong, so we compare them all.


# %%
def compare(x, g, dy):
    ours, right = (lab.evaluate(function, {"x": x, "g": g}, [dy]) for function in (gated, gated_ref))
    for name in right:
        print(f"{name:>13}: {'right' if torch.allclose(ours[name], right[name]) else 'WRONG'}")
    return ours["gradient of x"], right["gradient of x"]


_ = compare(*torch.randn(3, 5, 50, dtype=torch.float64))

# %% [markdown]
# The gate's gradient is right, so the loads of $x$ and $dy$ are sound. And in `float64` we cannot blame rounding.
#
# **Shrink the case.** Take away one thing at a time, for as long as the fault stays. One row of four needs no second
# program and no padding, so if it still fails, the strides and masks are cleared. Choose numbers that you will
# recognise when they come back.
#
# **Make the upstream gradient one-hot.** A backward pass is linear in $dy$. If $dy$ is 1 at one output and 0 elsewhere,
# then $dx$ holds the slopes of that output alone. We take $y_1$, whose gate is 10, and print our $dx$ above the
# reference's.

# %%
x, g, dy = torch.tensor([[[0, 0, 0, 0]], [[1, 10, 100, 1000]], [[0, 1, 0, 0]]], dtype=torch.float64)
print(*compare(x, g, dy), sep="\n")

# %% [markdown]
# The slope in $x_1$ is right. The other features reach $y_1$ only through the mean, and each should get $-g_1 / 4$, as
# in the last line. Ours get $-g_i / 4$: each has its own gate, in place of the output's.
#
# **Ask `gradcheck`.** Could the reference be the one at fault? `gradcheck` needs none, since it compares our backward
# with our own forward. On a case this small, it prints both matrices of slopes whole, with a column for each output.
# The *numerical* one comes from the forward. The *analytical* one comes from the backward, so its second column is the
# $dx$ that we have just seen.

# %%
with lab.rejected(RuntimeError):
    torch.autograd.gradcheck(lambda x: gated(x, g), x.clone().requires_grad_())

# %% [markdown]
# **Find the line.** Each matrix is the other's transpose. So the line that stores $dx$ repeats the forward, when it
# should retrace it. The forward centres and then gates, so the backward must gate and then centre:
# $dx = g\, dy - \langle g\, dy \rangle$. A gate of all ones would have hidden the difference. So give a check
# random parameters, whatever a model starts them at.

# %%
x, g, dy = torch.randn(3, 5, 50, dtype=torch.float64)
dx = lab.evaluate(gated_ref, {"x": x, "g": g}, [dy])["gradient of x"]
lab.assert_close(g * dy - (g * dy).mean(1, keepdim=True), dx)

# %% [markdown]
# ## What the interpreter cannot show
#
# **Races.** The interpreter runs the programs one after another, in order. So it accepts this running total, in which
# each program reads what the one before it stored. A GPU runs them at once, and the result depends on who comes first,
# which is called a *race*. To expose one on a CPU, number the programs backwards. A sound kernel will not notice.


# %%
@jit
def racing_kernel(totals_ptr, BACKWARDS: tl.constexpr):
    p = tl.num_programs(0) - 1 - tl.program_id(0) if BACKWARDS else tl.program_id(0)
    tl.store(totals_ptr + p + 1, tl.load(totals_ptr + p) + 1)


for backwards in (False, True):
    totals = torch.zeros(5)
    racing_kernel[(4,)](totals, backwards)
    print(totals.tolist())

# %% [markdown]
# A program's threads can race too, and the interpreter has no threads. If a program loads what it has itself stored,
# put `tl.debug_barrier()` between the two, where its threads wait for each other. On a GPU, NVIDIA's
# `compute-sanitizer` watches a script's kernels as they run:
#
# ```sh
# export PYTORCH_NO_CUDA_MEMORY_CACHING=1   # or a stray access lands in PyTorch's pool, and looks legal
# compute-sanitizer --tool memcheck python script.py    # accesses out of bounds
# compute-sanitizer --tool racecheck python script.py   # races between a program's threads
# ```
#
# Racecheck sees only *shared memory*, the small store in an SM through which threads exchange values. It would miss our
# running total, which races in HBM. For those, run a large case many times, and demand the same bits each time.
#
# **tf32.** Part 2 multiplies tiles with `tl.dot`. Given `float32`, a GPU's tensor cores keep only 11 of its 24
# significant bits, a format called *tf32*, while the interpreter keeps them all. So a check can pass here, and err by
# about $10^{-3}$ there. `input_precision="ieee"` asks for all the bits, at a cost in speed.
#
# **Code that the compiler refuses.** The interpreter accepts any Python, and the compiler only a part of it. This
# kernel sums a long row, tile by tile, and the interpreter finds nothing wrong. `recorded_launches` notes the launch,
# so that we can show it to the compiler.


# %%
@jit
def long_sum_kernel(x_ptr, sum_ptr, K, BK: tl.constexpr):
    partial = 0.0
    for start in range(0, K, BK):
        i = start + tl.arange(0, BK)
        partial += tl.load(x_ptr + i, mask=i < K, other=0)
    tl.store(sum_ptr, tl.sum(partial))


with recorded_launches() as launches:
    long_sum_kernel[(1,)](torch.ones(100), torch.empty(1), 100, BK=32)

# %% [markdown]
# ## Compiling without a GPU
#
# The compiler needs no GPU, only the name of one. `compile_for` takes the launch that we have just noted, and compiles
# it for `"sm90"`, the architecture of the H100. The exercises' checkers do the same with your answers.

# %%
with lab.rejected(CompilationError):
    compile_for(launches[0], "sm90")

# %% [markdown]
# A variable must keep its type through a loop, and a tile's shape is part of its type. `partial` begins as a number and
# becomes a tile, so it should begin as `tl.zeros([BK], tl.float32)`.
#
# A compiled kernel also tells us what it needs, before anything is timed. `resources` reports the registers of each
# thread, the bytes that each thread spills, and the shared memory of each program. For this we launch on *meta*
# tensors, which have a shape and a dtype but no data, so that nothing is allocated or run. Here are rows of 8,192
# features, with one warp and with eight.

# %%
x = torch.empty(32768, 8192, device="meta")
for warps in (1, 8):
    with recorded_launches() as launches:
        centre_kernel[(32768,)](x, torch.empty_like(x), 8192, BK=8192, num_warps=warps)
    needs = resources(compile_for(launches[0], "sm90"))
    print(f"num_warps={warps}: {needs}")
    assert (needs.spilled_bytes > 0) == (warps == 1)

# %% [markdown]
# We could have predicted that. The whole row must be held until its mean is known. One warp has 32 threads, so each
# holds 256 values, and a thread has at most 255 registers. With eight warps each holds 32, and nothing spills. The
# warps then need a little shared memory, to combine their sums.
#
# Spills make a kernel slow, and they are not the only price of a large tile. An SM has 65,536 registers, so the more
# each thread takes, the fewer warps it can hold, and the lower the occupancy. Too much shared memory is worse: the
# kernel compiles, and the GPU refuses to launch it. An H100 allows a program 227 KB, and some GPUs only 99 or 64.

# %% [markdown]
# ## Reading a profile
#
# A benchmark says *that* a kernel is slow, and a profile says why. NVIDIA's *Nsight Compute* runs each launch several
# times, and reads the GPU's own counters. On a machine with a GPU, this profiles one kernel of your script:
#
# ```sh
# ncu --set full --kernel-name squared_relu_kernel python my_script.py
# ```
#
# [The first chapter](01_start_here.py#Performance) found that squared ReLU is far slower with tiles of 128 than with
# tiles of 2,048, though both move the same bytes. Let us find out why. `lab.profile` runs `ncu` on a function, and an
# *experiment* is work on a GPU whose findings are recorded, so that you can read them without one.


# %% fold=false tags=["checks"] module="layers.squared_relu"
def launch_two_tile_sizes() -> None:
    x = lab.randn(32768, 8192, dtype=torch.bfloat16)
    for block in (2048, 128):
        squared_relu_forward(x, block)


@lab.experiment("Nsight Compute's profile of squared ReLU, with tiles of 2,048 and of 128")
def squared_relu_profile() -> dict[str, Any]:
    large, small = lab.profile(launch_two_tile_sizes, "squared_relu_kernel")
    return {"tiles of 2,048": large, "tiles of 128": small}


# %% [markdown]
# A profile has about two hundred lines. These ten answer four questions, which we always ask in the same order. Nsight
# Compute speaks CUDA's language, in which a program is a *block*, and HBM is *DRAM*. This profile is from an H200,
# which has the H100's 132 SMs and faster HBM.

# %%
metrics = ["Duration", "DRAM Throughput", "Compute (SM) Throughput", "Grid Size", "Instructions Executed"]
metrics += ["Theoretical Occupancy", "Achieved Occupancy", "Elapsed Cycles"]
metrics += ["Warp Cycles Per Issued Instruction", "Stall Long Scoreboard"]
Markdown(lab.compare_profiles(lab.findings(squared_relu_profile), metrics))

# %% [markdown]
# **Is anything at its limit?** *Duration* is the kernel's own time, with none of the host's: the small tiles take five
# times as long. The two *throughputs* say how busy HBM and the SMs are, as shares of a peak that even a plain copy does
# not reach. The large tiles use 87% of HBM's, so that kernel is memory-bound, and only moving fewer bytes could help
# it. The small tiles use under a fifth of either. A kernel like that is *latency-bound*: it spends its time waiting.
#
# **Is there more work than we thought?** *Grid Size* counts the programs, of which there are sixteen times as many.
# *Instructions Executed* counts each instruction once for each warp. It is four times as large, since a thread now
# finds its address and its mask for the sake of one element. But the SMs are far from busy, so that is not the cause.
#
# **Are there enough warps?** *Theoretical Occupancy* is what the registers and shared memory allow, and neither limits
# us here. *Achieved Occupancy* is what the SMs held on average. For the small tiles it is 38%, with two million
# programs waiting their turn. So programs end faster than the GPU starts new ones. *Elapsed Cycles* is the duration in
# ticks of the GPU's clock. Divide it by the 15,900 programs that each of the 132 SMs gets, and you find that an SM
# starts one about every 160 cycles.
#
# **What do the warps wait for?** A warp that cannot go on is *stalled*. *Warp Cycles Per Issued Instruction* is the
# average time from one of a warp's instructions to its next, and the *Stall* lines share those cycles out by cause,
# though their unit is printed as "inst". *Long Scoreboard* means waiting for a load from global memory. It is about
# four fifths of the time in both kernels, and is *longer* in the fast one, where HBM has a queue. So a stall is no
# fault by itself, as long as enough loads are on their way.
#
# Now we have the cause. A small program reads 256 bytes and writes 256. SMs that each move 512 bytes every 160 cycles
# cannot keep HBM busy, whatever they do with them. The cure is more bytes for each program.
#
# Other kernels have other stalls. *Short Scoreboard* is mostly a wait for shared memory, and *Barrier* a wait for the
# program's other warps. [The chunked kernel](../2_linear_attention/04_linear_attention.py#Performance) shows both.
#
# ## Triton's traps
#
# Here in one place are the traps that this book's kernels step around. Some belong to later chapters, so come back when
# a symptom turns up. Those down to `OutOfResources` raise an error, and the rest are silent.
#
# | Symptom | Cause | Cure |
# |---|---|---|
# | `tl.arange` is refused | Its length must be a `constexpr` power of two | Round up, and mask |
# | "No single truth value" | `if`, `and` or `max` on a tile | `tl.where`, `&`, `tl.maximum` |
# | `x[3]` or `x[:4]` is refused | A tile cannot be indexed or sliced | Load that part, or mask and sum |
# | `tl.exp` refuses a tile | It takes only 32 or 64 bits | Widen after loading |
# | "Loop-carried variable" | Its dtype or shape changes in the loop | Start from `tl.zeros` of the final type |
# | A name "is not defined" | It was set in one branch of an `if` | Set it before the `if` |
# | `break` does not compile | Compiled loops have no early exit | `while`, with a condition |
# | A global does not compile | A kernel reads only `constexpr` globals | Pass it as an argument |
# | `n.to(…)` fails if `n` is 1 | An argument of 1 becomes a constant | `do_not_specialize` |
# | `tl.dot` does not compile | The axis that is summed is too short | Pad it to 16, with zeros |
# | A large launch fails | A grid's second and third axes stop at 65,535 | Use the first, with `//` and `%` |
# | `OutOfResources` | Too much shared memory | A smaller tile, or fewer `num_stages` |
# | Wrong on a view | A pointer has no strides | `contiguous()`, or pass the strides |
# | Wrong past $2^{31}$ elements | Program ids and `tl.arange` have 32 bits | Widen before multiplying |
# | Wrong at odd sizes | The padding joins a reduction | `other=0` for a sum, $-\infty$ for a maximum |
# | Wrong at negative indices | `//` rounds towards zero, as in C | Divide only what is not negative |
# | NaN despite a mask | $0 \cdot \infty$ is NaN | Select with `tl.where`; do not multiply |
# | A NaN vanishes on a GPU | `tl.maximum` drops it | Compare, and select with `tl.where` |
# | `float64` errs by $10^{-8}$ | A Python float arrives as `float32` | Annotate it as `tl.float64` |
# | `float32` errs by $10^{-3}$ on a GPU | `tl.dot` uses tf32 | `input_precision="ieee"` |
# | Results vary between runs | A race, or atomic sums in any order | A barrier, or a second launch |
# | New lengths cause pauses | Each is a `constexpr`, or is specialised | A plain argument, and `do_not_specialize` |
# | A larger tile is far slower | Spills | More warps, or a smaller tile |
#
# If a kernel is right in the interpreter, has no race, and is wrong on just one version of Triton, then
# [the compiler may be wrong](../3_delta_rules/07_delta_gradients.py#When-the-compiler-is-wrong). Suspect that last.
#
# ## Takeaways
#
# - Which elements are wrong says more than how wrong they are.
# - For a wrong gradient, shrink the case, and send back a one-hot $dy$.
# - The interpreter checks values and addresses, and the compiler types and resources. Neither reports a race.
# - In a profile, first ask what is at its limit. Look at occupancy and stalls only if nothing is.
#
# ## Exercises
#
# **1.** The kernel below should write the variance $\langle (x - \langle x \rangle)^2 \rangle$ of each row of a
# `[rows, K]` matrix, as `float32`, with a program for each row. The matrix may be `float32` or `float16`, and `BK` is
# at least $K$. The kernel has two faults. Find them, and mend them.


# %%
# The checker of exercise 1. Run it before the cell below.
@lab.exercise(hint="Which case fails, and how does it differ from the one before? Print the tile after each step.")
def row_variance(kernel):
    for K, dtype in [(32, torch.float32), (20, torch.float32), (32, torch.float16)]:
        x, variance = (5000 + 100 * lab.randn(3, K)).to(dtype), lab.unwritten(3)
        kernel[(3,)](x, variance, K, BK=32)
        lab.assert_close(variance, x.float().var(1, correction=0), name=f"variance (K = {K}, {dtype})")


# %% tags=["exercise"]
@jit
def my_variance_kernel(x_ptr, variance_ptr, K, BK: tl.constexpr):
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, BK)
    x = tl.load(x_ptr + row * K + i, mask=i < K, other=0)
    centred = x - tl.sum(x) / K
    tl.store(variance_ptr + row, tl.sum(centred * centred) / K)


row_variance.attempt(my_variance_kernel)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# A full tile passes and a padded one fails. The padding loads as zero, but subtracting the mean makes it
# $-\langle x \rangle$, so it must be cleared again before the second sum. Then `float16` fails, because the row's sum
# is beyond 65,504, the largest number that it holds. Widen the tile as it is loaded.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 1, in code
@jit
def variance_kernel(x_ptr, variance_ptr, K, BK: tl.constexpr):
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, BK)
    x = tl.load(x_ptr + row * K + i, mask=i < K, other=0).to(tl.float32)
    centred = tl.where(i < K, x - tl.sum(x) / K, 0)
    tl.store(variance_ptr + row, tl.sum(centred * centred) / K)


row_variance.verify(variance_kernel)

# %% [markdown]
# **2.** To end this part, write a whole operator: the *softmax* $y_i = e^{x_i} / \sum_j e^{x_j}$ of each row of a
# `float32` matrix `[rows, K]`. Derive its backward pass, in terms of $y$ and $dy$ alone, and write both kernels.
# `on_rows` launches a program for each row. Some rows hold values near 100, where $e^x$ overflows, and some near −100.
#
# The host code is given. Its backward launch is an `operator` too, as `torch.compile` requires, and `outputs=["y"]`
# gives the forward's result a name, so that it can be saved.


# %%
# The checker of exercise 2. Run it before the cell below.
@lab.exercise(hint="Subtracting a row's maximum leaves y as it is. As in the l2 norm, each x acts in two ways.")
def whole_softmax(softmax):
    x = lab.randn(3, 20) + torch.tensor([[0], [100], [-100]], device=lab.DEVICE)
    lab.assert_matches_reference(softmax, lambda x: x.softmax(1), x=x)


# %% tags=["exercise"]
@jit
def my_softmax_kernel(x_ptr, y_ptr, K, BK: tl.constexpr):
    # Load the row, with padding that changes neither its maximum nor its sum of exponentials. Store y.
    pass


@jit
def my_softmax_backward_kernel(y_ptr, dy_ptr, dx_ptr, K, BK: tl.constexpr):
    # Load y and dy, reduce along the row, and store dx.
    pass


@operator
def my_softmax(x: Tensor) -> Tensor:
    return on_rows(my_softmax_kernel, x)


@operator
def my_softmax_backward(y: Tensor, dy: Tensor) -> Tensor:
    return on_rows(my_softmax_backward_kernel, y, dy)


@my_softmax.backward(saving=["y"], outputs=["y"])
def my_softmax_gradients(call, dy):
    return {"x": my_softmax_backward(call.y, dy)}


whole_softmax.attempt(my_softmax)

# %% [markdown]
# <details markdown="1">
# <summary>Solution</summary>
#
# Pad with $-\infty$, whose exponential is zero. Through its own numerator, $x_j$ gives $y_j$ the slope $y_j$. Through
# the denominator, it gives every $y_i$ the slope $-y_i\, y_j$. So $dx_j = y_j\, (dy_j - \sum_i y_i\, dy_i)$.
#
# </details>


# %% tags=["solution"]
# The solution to exercise 2, in code
@jit
def softmax_kernel(x_ptr, y_ptr, K, BK: tl.constexpr):
    i = tl.arange(0, BK)
    at = tl.program_id(0).to(tl.int64) * K + i
    x = tl.load(x_ptr + at, mask=i < K, other=-float("inf"))
    weights = tl.exp(x - tl.max(x))
    tl.store(y_ptr + at, weights / tl.sum(weights), mask=i < K)


@jit
def softmax_backward_kernel(y_ptr, dy_ptr, dx_ptr, K, BK: tl.constexpr):
    i = tl.arange(0, BK)
    at = tl.program_id(0).to(tl.int64) * K + i
    y, dy = tl.load(y_ptr + at, mask=i < K, other=0), tl.load(dy_ptr + at, mask=i < K, other=0)
    tl.store(dx_ptr + at, y * (dy - tl.sum(y * dy)), mask=i < K)


@operator
def row_softmax(x: Tensor) -> Tensor:
    return on_rows(softmax_kernel, x)


@operator
def row_softmax_backward(y: Tensor, dy: Tensor) -> Tensor:
    return on_rows(softmax_backward_kernel, y, dy)


@row_softmax.backward(saving=["y"], outputs=["y"])
def row_softmax_gradients(call, dy):
    return {"x": row_softmax_backward(call.y, dy)}


whole_softmax.verify(row_softmax)

# %% [markdown]
# ## Sources
#
# - The Triton project's [Debugging Triton](https://triton-lang.org/main/programming-guide/chapter-3/debugging.html)
#   describes printing, and the interpreter that the book's is built on. Outside the book, `TRITON_INTERPRET=1` turns
#   that on. The bounds checks and the NaN in masked places are our additions.
# - Its [softmax tutorial](https://github.com/triton-lang/triton/blob/main/python/tutorials/02-fused-softmax.py) has the
#   forward half of exercise 2.
# - NVIDIA's [Compute Sanitizer](https://docs.nvidia.com/compute-sanitizer/ComputeSanitizer) manual describes its tools.
# - NVIDIA's page on
#   [achieved occupancy](https://docs.nvidia.com/gameworks/content/developertools/desktop/analysis/report/cudaexperiments/kernellevel/achievedoccupancy.htm)
#   sets it beside the theoretical one, and Modal's
#   [GPU Glossary](https://modal.com/gpu-glossary/perf/warp-execution-state) explains the states of a warp.
