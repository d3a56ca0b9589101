"""Where the kernels can be used."""

import pytest
import torch

from fla_book.runtime import kernel_obstacle


@pytest.mark.parametrize(
    ("capability", "hip", "obstacle"),
    [
        ((7, 5), None, "the Tesla T4 is an sm75 card, and the kernels need sm80 or later"),
        ((8, 0), None, None),
        ((12, 0), None, None),
        ((7, 5), "7.0", None),
    ],
)
def test_only_nvidias_cards_before_sm80_are_too_old(capability, hip, obstacle, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device=None: "Tesla T4")
    monkeypatch.setattr(torch.version, "hip", hip)
    assert kernel_obstacle(torch.device("cuda")) == obstacle
    assert kernel_obstacle(torch.device("cpu")) is None


def test_apples_gpu_has_no_kernels():
    assert kernel_obstacle(torch.device("mps")) == "the kernels do not run on mps"
