"""Recorded measurements: their format, their reports, and noticing when the code has moved on."""

import dataclasses
import inspect
import json

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from fla_book.checks.recurrences.segments import linear_segments_speed
from fla_book.checks.rwkv7.language_model import model_speed
from fla_book.checks.sequences.local_cumsum import local_cumsum_speed
from fla_book.lab import experiments, measurements, records, shapes, timing, versions
from fla_book.lab.benchmarks import Benchmark, FasterThan, NearFloor, NearPeer, Workload
from fla_book.lab.catalogue import everything
from fla_book.lab.experiments import Experiment
from fla_book.lab.fingerprint import fingerprint
from fla_book.lab.reports import caption, report, verdict
from fla_book.lab.versions import headlines
from fla_book.ops.common import varlen
from fla_book.ops.recurrences.segments import Plan
from fla_book.ops.rwkv7 import block, group_norm
from fla_book.ops.sequences import global_cumsum, local_cumsum

# Made-up numbers in format 1, which every later release must go on reading.
FORMAT_1 = {
    "format": 1,
    "name": "local_cumsum_speed",
    "date": "2026-01-01",
    "method": "None: a test fixture.",
    "code_hash": "0",
    "machine": {
        "card": "imaginary GPU",
        "bytes_per_second": 1e12,
        "flops_per_second": 1e14,
        "versions": {"torch": "2"},
    },
    "axis": "T",
    "headline_size": 8,
    "peers": ["fla", "eager"],
    "sweep": {"8": {"floor_ms": 1.0, "ms": {"fla_book": 1.25, "a step": 2.0, "fla": 5.0, "eager": 2.5}}},
    "variants": {"packing": {"floor_ms": 2.0, "ms": {"fla_book": 3.0}}},
    "errors": {"fla_book": 1e-3, "a step": 1e-3, "fla": 2e-3, "eager": 3e-3},
    "peak_bytes": {"fla_book": 1e6, "a step": 1e6, "fla": 2e6, "eager": 3e6},
    "failures": ["Liger failed"],
}


@pytest.fixture
def users_record(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "checkout", lambda: None)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    path = tmp_path / "fla-book/measurements/local_cumsum_speed.json"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(FORMAT_1))
    return path


@pytest.mark.parametrize("benchmark_", everything(Benchmark), ids=lambda each: each.name)
def test_every_benchmark_is_recorded(benchmark_):
    assert measurements.read(records.SHIPPED / f"{benchmark_.name}.json").headline.ms["fla_book"] > 0


def test_the_users_record_comes_first_and_survives_saving(users_record):
    loaded = measurements.load("local_cumsum_speed")
    users_record.unlink()
    assert records.save(loaded) == users_record
    assert measurements.read(users_record) == loaded
    assert (loaded.headline.ms, loaded.errors) == (FORMAT_1["sweep"]["8"]["ms"], FORMAT_1["errors"])
    assert "NVIDIA" in measurements.load("pack_speed").machine.card


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not a measurement"),
        ("[]", "not a measurement"),
        ('{"format": 1}', "machine"),
        ('{"format": 9}', "format 9"),
        (json.dumps(FORMAT_1 | {"headline_size": 9}), "not a measurement"),
        (json.dumps(FORMAT_1 | {"errors": {"fla_book": 1e-3, "a step": 1e-3, "eager": 3e-3}}), "'fla'"),
    ],
)
def test_a_bad_file_is_named(users_record, text, message):
    users_record.write_text(text)
    with pytest.raises(records.MeasurementError, match=f"local_cumsum_speed.json .*{message}"):
        measurements.load("local_cumsum_speed")


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (NearFloor(1.25), ": met, at 1.250 × the floor"),
        (NearFloor(1.2), ": **missed**, at 1.250 × the floor"),
        (FasterThan(3), ": **missed**, at 2.000 × as fast as eager"),
        (FasterThan(3, "fla"), ": met, at 4.000 × as fast as fla"),
        (FasterThan(3, "Liger"), "was not timed"),
    ],
)
def test_verdicts(users_record, target, expected):
    assert expected in verdict(dataclasses.replace(local_cumsum_speed, target=target), measurements.read(users_record))


def test_report(users_record):
    text = report(local_cumsum_speed, measurements.read(users_record))
    assert "| fla | 5.000 | 5.00 | 4.00 | 2 | 2.0e-03 |" in text
    assert "With packing, a token costs 1.20 × as much. Liger failed." in text
    assert "imaginary GPU" in text
    assert "`g` is [B, T, H, D] = [8, 4096, 32, 128], in bfloat16. The floor" in text


def test_a_readers_own_benchmark_is_reported_without_shapes(users_record):
    def my_speed(T=8): ...

    text = report(dataclasses.replace(local_cumsum_speed, workload=my_speed), measurements.read(users_record))
    assert "|\n\nThe floor is 1.000 ms." in text


def test_the_table_of_shapes_has_every_benchmark():
    assert shapes.INPUTS.keys() == {each.name for each in everything(Benchmark)}, "edit fla_book/lab/shapes.py"


def test_the_table_of_shapes_agrees_with_the_workloads():
    for benchmark in everything(Benchmark):
        if benchmark.name in shapes.MODELS:
            continue
        with FakeTensorMode():
            arguments = dict(benchmark.workload().arguments)
            if "desired_shape" in arguments:
                arguments["desired_shape"] = arguments["x"].new_empty(arguments["desired_shape"])
        for name, dtype, sizes in shapes.INPUTS[benchmark.name]:
            tensor = arguments[name]
            assert (tensor.shape, tensor.dtype) == (tuple(sizes.values()), getattr(torch, dtype)), benchmark.name
        assert shapes.INPUTS[benchmark.name][0].sizes[benchmark.axis.name] == benchmark.axis.default, benchmark.name
        if {"k", "v"} <= arguments.keys():
            assert arguments["k"].shape[-1] == arguments["v"].shape[-1], benchmark.name


@pytest.mark.parametrize("name", shapes.MODELS)
def test_the_table_of_models_agrees_with_the_workloads(name, monkeypatch):
    """A model cannot be made of fake tensors, so the workload is stopped when it asks for one."""

    def stop(*arguments):
        raise StopIteration(arguments)

    (workload,) = (each.workload for each in everything(Benchmark) if each.name == name)
    monkeypatch.setitem(workload.__globals__, "random_model", stop)
    with pytest.raises(StopIteration) as asked:
        workload()
    *sizes, dtype = shapes.MODELS[name]
    assert asked.value.value == (*sizes, getattr(torch, dtype))
    defaults = {name: each.default for name, each in inspect.signature(workload).parameters.items()}
    assert shapes.INPUTS[name][0].sizes == {"B": defaults["B"], "T": defaults.get("T", 1)}
    _, D, layers, _ = sizes
    assert shapes.in_full(name).endswith(f"is in bfloat16, with {layers} layers, D = {D}, K = 64 and V = 65536.")
    assert shapes.in_brief(name, sizes=False) == "[B, T], bfloat16"


def test_the_caption_notices_a_change_deep_in_the_kernels_and_no_other(users_record, monkeypatch):
    fresh = dataclasses.replace(measurements.read(users_record), code_hash=fingerprint(local_cumsum_speed.workload))
    monkeypatch.setattr(global_cumsum, "sum_rows", local_cumsum.scan_rows)
    assert "changed" not in caption(local_cumsum_speed.workload, fresh.machine, fresh.code_hash)
    monkeypatch.setattr(varlen, "sequence_bounds", local_cumsum.scan_rows)
    assert "changed" in caption(local_cumsum_speed.workload, fresh.machine, fresh.code_hash)


@pytest.mark.parametrize(
    ("target", "ending"),
    [
        (NearPeer(0.5, "eager", memory_ratio=0.4), "met, at 0.500 × the time of eager, in 0.33 × its memory."),
        (NearPeer(0.5, "eager", memory_ratio=0.3), "**missed**, at 0.500 × the time of eager, in 0.33 × its memory."),
        (NearPeer(0.4, "eager"), "**missed**, at 0.500 × the time of eager."),
        (NearPeer(1, "Liger"), "which was not timed."),
    ],
)
def test_a_target_beside_a_peer(users_record, target, ending):
    benchmark = dataclasses.replace(local_cumsum_speed, target=target)
    assert verdict(benchmark, measurements.load("local_cumsum_speed")).endswith(ending)


def test_a_peer_that_overwrites_its_input_does_not_affect_the_others(monkeypatch):
    seen = []

    def honest(x):
        seen.append(x.tolist())
        return 2 * x

    monkeypatch.setattr(timing, "_milliseconds", lambda calls: {name: call().numel() for name, call in calls.items()})
    monkeypatch.setattr(timing, "_peak_bytes", lambda step: step().nbytes)
    peers = {"overwrites": lambda x: x.mul_(2), "honest": honest}
    workload = Workload(honest, honest, {"x": torch.ones(1)}, least_bytes=8, peers=peers)
    point = timing._time_all(workload, records.Machine(**FORMAT_1["machine"]), "one size", [])
    errors, _ = timing._errors_and_memory(workload, list(point.ms))
    assert errors == {"fla_book": 0, "overwrites": 0, "honest": 0}
    assert all(values == [1] for values in seen)


def test_a_yardstick_has_a_time_but_no_error(users_record):
    users_record.write_text(json.dumps(FORMAT_1 | {"errors": FORMAT_1["errors"] | {"eager": None}}))
    assert "| eager | 2.500 | 2.50 | 2.00 | 3 | n/a |" in report(local_cumsum_speed, measurements.read(users_record))


def test_headlines_stand_beside_the_records(users_record, monkeypatch):
    found = {"ms": {"fla_book": 2.0, "fla": 9.0, "eager": 3.0}, "variants": {"packing": 4.0}}
    machine = records.Machine(**FORMAT_1["machine"] | {"versions": {"triton": "1.0"}})
    outcome = experiments.Outcome("again", "2026-01-01", "0", machine, {"local_cumsum_speed": found})
    monkeypatch.setattr(experiments, "load", lambda name: outcome)
    text = versions.beside_records(Experiment(local_cumsum_speed.workload, "Again"))
    assert "| Triton 1.0, ms |" in text
    assert "| 1.250 | 2.00 × eager | 2.000 | 1.50 × eager |\n| … packing | 3.000 |  | 4.000 |  |" in text


def test_no_two_records_share_a_name():
    names = [each.name for kind in (Benchmark, Experiment) for each in everything(kind)]
    assert len(set(names)) == len(names)


@pytest.mark.parametrize("experiment", everything(Experiment), ids=lambda each: each.name)
def test_every_experiment_is_recorded(experiment):
    assert experiments.load(experiment.name).findings


def test_a_models_hash_follows_its_methods_and_its_parts(monkeypatch):
    hashes = {fingerprint(model_speed.workload)}
    monkeypatch.setattr(block.TimeMixing, "forward", block.ChannelMixing.forward)
    hashes.add(fingerprint(model_speed.workload))
    monkeypatch.setattr(group_norm, "gated_group_norm_kernel", group_norm.gated_group_norm_backward_kernel)
    assert len(hashes | {fingerprint(model_speed.workload)}) == 3


def test_a_hash_follows_the_benchmarks_that_an_experiment_times_again(monkeypatch):
    def on_the_oldest():
        return headlines(local_cumsum_speed)

    on_the_oldest.__module__ = "__main__"  # as in a chapter
    before = fingerprint(on_the_oldest)
    monkeypatch.setattr(varlen, "sequence_bounds", local_cumsum.scan_rows)
    assert fingerprint(on_the_oldest) != before


def test_a_hash_follows_the_methods_of_a_named_tuple(monkeypatch):
    before = fingerprint(linear_segments_speed.workload)
    monkeypatch.setattr(Plan, "N", Plan.T)
    assert fingerprint(linear_segments_speed.workload) != before
