"""The chapters' workbench: checks, comparisons, benchmarks and figures. The operators never import it."""

from fla_book.lab.benchmarks import FasterThan, NearFloor, NearPeer, Workload, benchmark, installed_peer, torch_peers
from fla_book.lab.charts import plot_bars, plot_lines, plot_losses
from fla_book.lab.checks import DEVICE, case, check, full_size, run
from fla_book.lab.compare import TOLERANCES, assert_close, rejected
from fla_book.lab.diagrams import Step, draw_flow
from fla_book.lab.examples import Sample, example, on_a_copy
from fla_book.lab.exercises import exercise
from fla_book.lab.experiments import experiment, findings, show_findings
from fla_book.lab.experiments import load as outcome
from fla_book.lab.figures import GAP, Boxes, draw_boxes
from fla_book.lab.files import book_text
from fla_book.lab.gradients import assert_gradcheck, assert_matches_reference, evaluate, evaluate_exactly
from fla_book.lab.inputs import batch, bounds_of, labels, mixed_lengths, randn, sequences, unwritten
from fla_book.lab.measurements import load as recorded
from fla_book.lab.nsight import compare_profiles, profile
from fla_book.lab.plots import plot_roofline, show
from fla_book.lab.ranks import lone_rank, on_ranks
from fla_book.lab.timing import contest, host_microseconds, with_host_ahead
from fla_book.lab.versions import beside_records, headlines

__all__ = [
    "Boxes",
    "DEVICE",
    "FasterThan",
    "GAP",
    "NearFloor",
    "NearPeer",
    "Sample",
    "Step",
    "TOLERANCES",
    "Workload",
    "assert_close",
    "assert_gradcheck",
    "assert_matches_reference",
    "batch",
    "benchmark",
    "beside_records",
    "book_text",
    "bounds_of",
    "case",
    "check",
    "compare_profiles",
    "contest",
    "draw_boxes",
    "draw_flow",
    "evaluate",
    "evaluate_exactly",
    "example",
    "exercise",
    "experiment",
    "findings",
    "full_size",
    "headlines",
    "host_microseconds",
    "installed_peer",
    "labels",
    "lone_rank",
    "mixed_lengths",
    "on_a_copy",
    "on_ranks",
    "outcome",
    "plot_bars",
    "plot_lines",
    "plot_losses",
    "plot_roofline",
    "profile",
    "randn",
    "recorded",
    "rejected",
    "run",
    "sequences",
    "show",
    "show_findings",
    "torch_peers",
    "unwritten",
    "with_host_ahead",
]
