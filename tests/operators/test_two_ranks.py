"""Both losses over a split vocabulary, and a sharded head, in two real processes over gloo on loopback."""

import datetime
import itertools
import os

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn

import fla_book
from fla_book.checks.losses.cross_entropy import EVERY_OPTION
from fla_book.lab import assert_close, evaluate
from fla_book.lab.gradients import evaluate_exactly

V = 24


def split_equals_whole(rank, group):
    mine = slice(rank * V // 2, (rank + 1) * V // 2)
    target = torch.tensor([[0, V // 2 - 1, -100], [V // 2, V - 1, 5]])
    for reduction, options in itertools.product(("mean", "sum", "none"), ({}, EVERY_OPTION)):
        common = {"target": target, "reduction": reduction, **options}
        upstream = [torch.randn(target.shape if reduction == "none" else ())]

        logits = 3 * torch.randn(2, 3, V)
        if not options:
            logits[0, 0, V // 2 :] = -torch.inf  # one rank's whole slice
        whole = evaluate_exactly(fla_book.cross_entropy_ref, {"input": logits, **common}, upstream)
        split = evaluate(
            fla_book.cross_entropy, {"input": logits[..., mine], "process_group": group, **common}, upstream
        )
        assert_close(split["output"], whole["output"], dtype=torch.float32)
        assert_close(split["gradient of input"], whole["gradient of input"][..., mine], dtype=torch.float32)

        head, common = {"weight": torch.randn(V, 5), "bias": torch.randn(V)}, common | {"x": torch.randn(2, 3, 5)}
        whole = evaluate_exactly(fla_book.linear_cross_entropy_ref, head | common, upstream)
        shard = {name: each[mine] for name, each in head.items()} | {"process_group": group, "num_chunks": 2}
        for name, actual in evaluate(fla_book.linear_cross_entropy, shard | common, upstream).items():
            expected = whole[name][mine] if name.split()[-1] in head else whole[name]
            assert_close(actual, expected, dtype=torch.float32, name=name)


def it_compiles(rank, group):
    x, target, weight = torch.randn(4, 5), torch.tensor([0, 7, 13, 23]), torch.randn(2, V // 2, 5)[rank]
    module = fla_book.FusedLinearCrossEntropyLoss(process_group=group)
    arguments, upstream = {"x": x, "target": target, "weight": weight}, [torch.randn(())]
    compiled = evaluate(torch.compile(module, fullgraph=True, backend="aot_eager"), arguments, upstream)
    assert all(map(torch.equal, compiled.values(), evaluate(module, arguments, upstream).values()))


def mistakes_raise_on_every_rank(rank, group):
    with pytest.raises(ValueError, match=r"slices of \[4, 5\] classes"):
        fla_book.cross_entropy(torch.zeros(1, 4 + rank), torch.tensor([8]), process_group=group)
    with pytest.raises(ValueError, match="target holds 8; expected labels from 0 to 7"):
        fla_book.cross_entropy(torch.zeros(1, 4), torch.tensor([8]), process_group=group)


def a_sharded_head_works_inside_its_forward(rank, group):
    from torch.distributed.fsdp import fully_shard

    class Head(nn.Linear):
        def forward(self, x, target):
            return fla_book.linear_cross_entropy(x, target, self.weight, self.bias)

    head, x, target = Head(5, V), torch.randn(2, 3, 5), torch.randint(V, (2, 3))
    (expected,) = torch.autograd.grad(head(x, target), head.weight)
    fully_shard(head, mesh=dist.device_mesh.DeviceMesh.from_group(group, "cpu"))
    with pytest.raises(TypeError, match="weight is a DTensor"):
        fla_book.linear_cross_entropy(x, target, head.weight)
    head(x[rank], target[rank]).backward()
    assert_close(head.weight.grad.full_tensor(), expected)


def one_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(minutes=3), world_size=2, rank=rank)
    torch.manual_seed(0)
    for part in (
        split_equals_whole,
        it_compiles,
        mistakes_raise_on_every_rank,
        a_sharded_head_works_inside_its_forward,
    ):
        part(rank, dist.group.WORLD)
    dist.barrier()
    dist.destroy_process_group()


def test_two_ranks(tmp_path):
    torch.multiprocessing.spawn(one_rank, (tmp_path / "store",), nprocs=2)
