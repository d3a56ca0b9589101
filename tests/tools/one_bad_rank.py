"""Run by torchrun: `fla-book train`, with a step that spoils the last rank's slice of a weight, and then SIGTERM."""

import torch
from training_runs import terminate

from fla_book.tools import cli
from fla_book.tools.language import trainer

real = trainer.train_step


def bad_step(model, *rest):
    loss = real(model, *rest)
    if torch.distributed.get_rank() == torch.distributed.get_world_size() - 1:
        model.head.weight.detach().to_local().fill_(torch.nan)
        terminate()
    return loss


trainer.train_step = bad_step
cli.main()
