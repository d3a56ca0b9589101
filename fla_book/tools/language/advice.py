"""What the losses of a finished run say about the next one."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

NOISE = 1.02  # a smaller rise of a loss means nothing
WIDE_GAP = 1.25  # of the held-out loss over the training loss
STEPS_AVERAGED = 10


class Baseline(NamedTuple):
    """The loss to beat."""

    name: str
    loss: float


def advice(training: Sequence[float], held_out: Mapping[int, float], baseline: Baseline) -> str | None:
    def training_loss_at(step: int) -> float:
        return statistics.fmean(training[max(step - STEPS_AVERAGED, 0) : step])

    last, lowest = len(training), min(held_out, key=held_out.__getitem__)
    more_text = "Try more text. More steps will not help."
    is_beaten, not_beaten = held_out[lowest] < baseline.loss, f"The model has not beaten the {baseline.name}"
    if held_out[last] > NOISE * held_out[lowest]:
        if training_loss_at(last) > training_loss_at(lowest):
            rise = f"Both losses rose after step {lowest}. Try a lower --lr, with another --out."
        else:
            rise = f"The held-out loss rose after step {lowest}, as the model learned its text by heart. {more_text}"
        return rise if is_beaten else f"{not_beaten}. {rise}"
    if is_beaten:
        return None
    if held_out[last] > WIDE_GAP * training_loss_at(last):
        return f"{not_beaten}, and does far better on the text that it has seen. {more_text}"
    return f"{not_beaten}. Try more --steps, or another --lr with another --out."
