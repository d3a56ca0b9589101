"""DDP and FSDP2 through the kernels, in two real processes over gloo on loopback."""

import copy
import datetime
import os

import torch
import torch.distributed as dist
import torch.multiprocessing

from fla_book import RWKV7
from fla_book.checks.block import randomised
from fla_book.lab import assert_close
from fla_book.ops.training import loss_on, spread_over_ranks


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
    dist.destroy_process_group()


def test_gradients_equal_those_of_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torch.multiprocessing.spawn(one_of_two, (tmp_path,), nprocs=2)
