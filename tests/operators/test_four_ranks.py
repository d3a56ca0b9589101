"""Context parallelism in four real processes over gloo on loopback. Where there is a GPU, they share it."""

import copy
import datetime
import multiprocessing
import os

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn

import fla_book
from fla_book import lab
from fla_book.checks.scaling.context import OPERATORS, assert_equals_whole, on_all_ranks, on_one_rank, own_inputs


def every_operator_equals_the_whole(group):
    T = 3 * group.size()
    for name in OPERATORS:
        assert_equals_whole(on_one_rank(name, shape=(1, T, 1, 4, 2), lengths=[2, 0, T - 4, 1]), group)


def calls_that_differ_raise_on_every_rank(group):
    inputs = own_inputs(on_one_rank("GLA", shape=(1, 12, 2, 4, 2), lengths=[5, 4]).inputs, group)
    tokens = {name: inputs[name] for name in "qkvg"}
    mistakes = [
        ({name: each[:, :2] for name, each in tokens.items()}, r"q as a \[1, 3, 2, 4\] .* q as a \[1, 2, 2, 4\]"),
        ({name: each[:, :, :1] for name, each in tokens.items()}, r"q as a \[1, 3, 1, 4\]"),
        ({"k": inputs["k"][:, :2]}, r"k as a \[1, 2, 2, 4\]"),
        ({"v": inputs["v"].double()}, "torch.float64"),
        ({"v": "nonsense"}, "v as a"),
        ({"g": inputs["g"].detach().requires_grad_()}, "that wants a gradient"),
        ({"output_final_state": False}, "output_final_state=False"),
        ({"scale": 0.5}, "scale=0.5"),
        ({"cu_seqlens": lab.bounds_of([4, 5])}, "cu_seqlens with the checksum"),
    ]
    for mistake, message in mistakes:
        with pytest.raises(ValueError, match=f"^process_group has ranks whose calls differ.*{message}"):
            fla_book.chunk_gla(**inputs | (mistake if group.rank() == 2 else {}))
    with pytest.raises(ValueError, match="calls differ"):
        (fla_book.chunk_simple_gla if group.rank() == 1 else fla_book.chunk_gla)(**inputs)


def it_compiles(group, name):
    for lengths in (None, [1, 4, 1]):
        whole = on_one_rank(name, shape=(1, 8, 1, 4, 2), lengths=lengths)
        compiled = torch.compile(whole.function, fullgraph=True, backend="aot_eager")
        found, expected = on_all_ranks(whole._replace(function=compiled), group), on_all_ranks(whole, group)
        assert all(map(torch.equal, found.values(), expected.values()))
    unpacked = on_one_rank(name, shape=(1, 3 + group.rank(), 1, 4, 2))
    with pytest.raises(ValueError, match="calls differ"):
        compiled(**unpacked.inputs, process_group=group)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection, self.convolution = nn.Linear(4, 14), fla_book.ShortConvolution(12, 4)
        self.A_log = nn.Parameter(torch.full((1,), -3.0))

    def forward(self, x, **where):
        qkv, g, beta = self.projection(x).split([12, 1, 1], dim=2)
        q, k, v = self.convolution(qkv, **where)[0][:, :, None].chunk(3, dim=3)
        gates = {"use_gate_in_kernel": True, "A_log": self.A_log, "use_beta_sigmoid_in_kernel": True}
        o, _ = fla_book.chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=True, **gates, **where)
        return (o[:, :, 0] - x).square().mean()


def it_trains_beside_fsdp():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    alone, x, bounds = Layer(), torch.randn(2, 1, 8, 4), torch.tensor([[0, 3, 8], [0, 6, 7]])
    sharded = fully_shard(copy.deepcopy(alone), mesh=init_device_mesh("cpu", (4,)))
    for row, cu_seqlens in zip(x, bounds, strict=True):
        (alone(row, cu_seqlens=cu_seqlens) / 2).backward()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("batch", "tokens"))
    row, half = mesh.get_coordinate()
    sharded(x[row].chunk(2, dim=1)[half], cu_seqlens=bounds[row], process_group=mesh.get_group("tokens")).backward()
    for (name, weight), expected in zip(sharded.named_parameters(), alone.parameters(), strict=True):
        lab.assert_close(weight.grad.full_tensor().flatten(), expected.grad.flatten(), tolerance=1e-4, name=name)


def one_of_four(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(minutes=10), world_size=4, rank=rank)
    torch.manual_seed(0)
    calls_that_differ_raise_on_every_rank(dist.group.WORLD)
    every_operator_equals_the_whole(dist.group.WORLD)
    pair, _ = dist.new_subgroups(2)  # in the second, a rank's number in the group is not that in the world
    it_compiles(pair, "KDA" if rank < 2 else "convolution")
    it_trains_beside_fsdp()
    dist.barrier()
    dist.destroy_process_group()


def test_four_ranks(tmp_path):
    # Most of the time goes on imports, which a fork server makes only once. CUDA does not survive a fork.
    multiprocessing.set_forkserver_preload(
        ["torch._dynamo", "torch.distributed.fsdp", "fla_book.checks.scaling.context"]
    )
    method = "spawn" if torch.cuda.is_available() else "forkserver"
    torch.multiprocessing.start_processes(one_of_four, (tmp_path / "store",), nprocs=4, start_method=method)
