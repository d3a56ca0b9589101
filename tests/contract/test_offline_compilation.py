"""Every kernel compiles for each supported GPU, within its shared memory and tensor memory."""

from unittest import mock

import pytest
import torch
from sampling import every_kernel
from variants import LIKE_SM89, Tiling, covering, multiplies_tiles, variants_by_kernel

import fla_book
from fla_book import lab
from fla_book.checks.recurrences.linear.ssd.decoding import token_inputs
from fla_book.checks.scaling.context import OPERATORS, RULES
from fla_book.checks.scaling.serving import POOLED, in_a_pool
from fla_book.lab.gradients import as_leaves, outputs_of
from fla_book.lab.offline import ARCHITECTURES, compile_for, exceeded_limits, known_miscompiles
from fla_book.runtime import host, recorded_launches

# One architecture after another, as the launches of only the latest are kept.
for_each_kernel = pytest.mark.parametrize(
    ("architecture", "kernel"), [(each, kernel) for each in ARCHITECTURES for kernel in sorted(every_kernel())]
)


def assert_compiles(launch, architecture):
    compiled = compile_for(launch, architecture)
    assert exceeded_limits(compiled, architecture) == [], Tiling.of(launch)
    assert known_miscompiles(compiled) == [], Tiling.of(launch)


@pytest.mark.offline
@for_each_kernel
def test_the_covering_variants_compile(architecture, kernel):
    launches = covering(variants_by_kernel(architecture)[kernel], architecture)
    if not launches and architecture in LIKE_SM89:
        pytest.skip("other GPUs compile all of this kernel's tiles")
    assert launches
    for launch in launches:
        assert_compiles(launch, architecture)


@pytest.mark.offline
@pytest.mark.exhaustive
@for_each_kernel
def test_every_variant_compiles(architecture, kernel):
    for launch in variants_by_kernel(architecture)[kernel]:
        assert_compiles(launch, architecture)


def without_data(inputs):
    return {name: each.to("meta") if torch.is_tensor(each) else each for name, each in inputs.items()}


in_ci_for_sm90 = pytest.mark.parametrize(
    "architecture",
    [each if each == "sm90" else pytest.param(each, marks=pytest.mark.exhaustive) for each in ARCHITECTURES],
)


@pytest.mark.offline
@in_ci_for_sm90
def test_the_kernels_compile_with_a_pool(architecture):
    with recorded_launches() as launches:
        for name, (function, _, make) in POOLED.items():
            shape = (2, 1, 1024) if name == "convolution" else (2, 1, 2, 128, 128)
            function(**without_data(in_a_pool(make(shape=shape, dtype=torch.bfloat16))))
        indices = {"state_batch_indices": torch.arange(2)}
        fla_book.selective_state_update(**without_data(token_inputs(2, 4, 64, 2, 128, torch.bfloat16) | indices))
    assert len(launches) == len(POOLED) + 1
    for launch in launches:
        assert_compiles(launch, architecture)


@pytest.mark.offline
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_slices_map_compiles_with_wide_keys(architecture, name):
    """One GPU never cuts such sequences, so only a rank finds these maps and joins them."""
    function, _, make = OPERATORS[name]
    inputs = as_leaves(without_data(make(shape=(1, 2, 16, 256, 256), dtype=torch.bfloat16, lengths=None)))
    with (
        mock.patch.object(host, "INTERPRETED_ARCHITECTURE", architecture),
        lab.lone_rank(1, 3) as group,
        recorded_launches() as launches,
    ):
        outputs_of(function(**inputs, process_group=group))[0].sum().backward()
    maps = [each for each in launches if "COLUMNS" in each.kernel.arg_names and each.args[7] == 512]
    assert len(maps) == 2
    for launch in (*maps, next(each for each in launches if each.kernel.__name__ == "join_blocks_kernel")):
        assert_compiles(launch, architecture)


def test_these_sizes_reach_every_kernel_and_the_tuned_tiles():
    variants = variants_by_kernel("sm90")
    assert variants.keys() == every_kernel()
    for kernel, rows in {
        "linear_attn_chunk_kernel": 64,
        "delta_rule_bwd_inputs_kernel": 64,
        "dplr_chunk_kernel": 32,
    }.items():
        assert multiplies_tiles(variants[kernel][0].kernel)
        assert rows in {Tiling.of(each).rows for each in covering(variants[kernel], "sm90")}
