"""DDP and FSDP2 through the kernels, in two real processes over gloo on loopback."""

import copy
import datetime
import os

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.fsdp import fully_shard

from fla_book import RWKV7, DropoutAddLayerNorm, DropoutAddRMSNorm
from fla_book.checks.rwkv7.block import randomised
from fla_book.lab import assert_close
from fla_book.ops.rwkv7.training import loss_on, spread_over_ranks


def sharded_weights_start_as_whole_ones_do(mesh):
    for make in (lambda: RWKV7(51, 48, 2, 16), lambda: DropoutAddLayerNorm(5), lambda: DropoutAddRMSNorm(5)):
        with torch.device("meta"):
            sharded = make()
        for unit in (*getattr(sharded, "blocks", ()), sharded):
            fully_shard(unit, mesh=mesh)
        whole = make()
        for model, seed in [(whole, 0), (sharded, dist.get_rank())]:  # only rank 0's seed counts
            model.to_empty(device="cpu").requires_grad_(False)
            for weight in model.parameters():
                weight.fill_(torch.nan)
            torch.manual_seed(seed)
            model.reset_parameters()
        for (name, weight), expected in zip(sharded.named_parameters(), whole.parameters(), strict=True):
            assert torch.equal(weight.full_tensor(), expected), name


def any_module_can_be_a_unit(mesh, alone, windows):
    model = copy.deepcopy(alone)
    model.kernels = alone.kernels = False
    block = model.blocks[0]
    for unit in (model.emb, block.ln1, block.att.ln_x, block.ffn.key, model.ln_out, model.head, model):
        fully_shard(unit, mesh=mesh)
    assert torch.equal(*(each.generate([1, 2, 3], 3, temperature=0) for each in (model, alone)))
    loss_on(model, windows.chunk(2)[dist.get_rank()]).backward()
    for (name, weight), expected in zip(model.named_parameters(), alone.parameters(), strict=True):
        assert_close(weight.grad.full_tensor(), expected.grad, name=name)


def one_of_two(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(minutes=3), world_size=2, rank=rank)
    torch.manual_seed(0)
    alone, windows = randomised(RWKV7(50, 16, 2, 16)), torch.randint(50, (2, 7))
    models = {shard: copy.deepcopy(alone) for shard in (False, True)}
    loss_on(alone, windows).backward()

    for shard, model in models.items():
        assert model.kernels
        spread = spread_over_ranks(model, shard)
        own = windows[rank : rank + 1]
        # A second pass would hang or raise if DDP had found a weight with no gradient.
        loss_on(spread, own).backward()
        (model.loss(own[:, :-1], own[:, 1:]) if shard else loss_on(spread, own)).backward()
        for (name, weight), expected in zip(model.named_parameters(), alone.parameters(), strict=True):
            assert_close(weight.grad.full_tensor() if shard else weight.grad, 2 * expected.grad, name=name)

    models[True].save(folder / "sharded.pth")
    dist.barrier()
    assert all(map(torch.equal, RWKV7.load(folder / "sharded.pth").parameters(), alone.parameters()))

    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    sharded_weights_start_as_whole_ones_do(mesh)
    any_module_can_be_a_unit(mesh, alone, windows)
    dist.destroy_process_group()


def test_weights_and_gradients_equal_those_of_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(one_of_two, (tmp_path,), nprocs=2)
