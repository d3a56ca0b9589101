"""The work of `fla-book check`, which needs no notebook packages."""

from collections.abc import Sequence

import torch

from fla_book.lab.checks import DEVICE, GPU_OBSTACLE, Check
from fla_book.tools.console import console, progress_bars
from fla_book.tools.errors import require_kernels


def run_checks(checks: Sequence[Check]) -> int:
    """Run every case that this machine can, going on after a failure. Returns the number that failed."""
    require_kernels()
    place = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "the CPU, interpreted"
    console.print(f"Checking on {place}" + (f", because {GPU_OBSTACLE}" if GPU_OBSTACLE else ""))
    runnable = {check.name: [each for each in check.cases if each.runs_here] for check in checks}
    total, failed = sum(map(len, runnable.values())), 0
    with progress_bars() as progress:
        bar = progress.add_task("", total=total)
        for check in checks:
            progress.update(bar, description=check.name)
            failed_before = failed
            for each in runnable[check.name]:
                try:
                    check.run_case(each)
                except Exception as error:
                    failed += 1
                    console.print(f"FAILED {check.label(each)}: {type(error).__name__}: {error}", style="red")
                progress.advance(bar)
            if failed == failed_before:
                console.print(f"ok {check.name}")
    skipped = sum(len(check.cases) for check in checks) - total
    if skipped:
        console.print("The full-size cases are skipped, as they need a GPU.")
    console.print(f"{total - failed} passed, {failed} failed, {skipped} skipped")
    return failed
