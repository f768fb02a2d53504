"""The docs show the published records, and each benchmark still runs: here on the CPU, at tiny sizes."""

import functools
import importlib
import re
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import publish
import pytest
import records
import tables
import torch
from tflite_writer import ModelWriter

from tflite_gpu_ops.backends.spec import KernelSpec, Target

from .support.backends import load

DIGITS = records.ROOT / "examples" / "digits"
MODEL = DIGITS / "model.tflite"


def test_the_docs_show_the_published_records():
    assert publish.stale(records.read()) == [], "run benchmarks/publish.py"


def test_every_table_stands_once():
    text = "".join((records.ROOT / page).read_text(encoding="utf-8") for page in publish.PAGES)
    assert sorted(re.findall(r"publish.py: (\w+)", text)) == sorted([*tables.TABLES, "headline"])
    assert {record.benchmark for record in records.read()} == {*tables.TABLES}


def test_a_new_record_makes_pages_and_charts_stale_until_it_is_published(tmp_path):
    shutil.copytree(records.ROOT / "docs", tmp_path / "docs")
    shutil.copy(records.ROOT / "README.md", tmp_path)
    old = publish.fullest("mobilenet", records.read())
    every = [replace(old, commit="faster", rows=[row | {"speedup": 9.0} for row in old.rows]), *records.read()]
    assert publish.stale(every, tmp_path) == ["README.md", "docs/speed.md", "docs/mobilenet.png"]
    publish.publish(every, tmp_path)
    assert publish.stale(every, tmp_path) == []
    assert "**9.0 times**" in (tmp_path / "README.md").read_text(encoding="utf-8")


def halves(commit, **times):
    """A record with our time and the peer's for each model."""
    rows = [
        {"model": name, "ours_us": ours, "compiled_us": peer, "speedup": peer and peer / ours}
        for name, (ours, peer) in times.items()
    ]
    return records.Record("half_precision", "2026-01-01", commit, "card", None, {}, rows=rows)


def test_a_rerun_of_some_models_has_its_own_table_and_mean():
    old = halves("old", a=(10, 20), b=(10, 30))
    text = tables.markdown("half_precision", [halves("new", a=(5, 40)), old])
    assert [line for line in text.splitlines() if line and not line.startswith(("| Model", "|-"))] == [
        "*card; commit new.*",
        "| a | 5 | 40 | 8.00 |",
        "| geometric mean | | | **8.00** |",
        "*card; commit old.*",
        "| b | 10 | 30 | 3.00 |",
        "| geometric mean | | | **3.00** |",
    ]


def test_a_rerun_without_the_peer_gets_no_ratio_and_replaces_none():
    every = [halves("new", a=(5, None)), halves("old", a=(10, 20))]
    new, old = tables.markdown("half_precision", every).split("commit old")
    assert "| Model | Ours, µs |\n|---|--:|\n| a | 5 |\n" in new
    assert "| a | 10 | 20 | 2.00 |" in old
    assert publish.fullest("half_precision", every).commit == "old"


@pytest.fixture
def run_benchmark(monkeypatch, tmp_path):
    """Runs a script with the CPU in the GPU's place, and gives its record, each field of which must be shown."""
    import measure

    def run(name, *arguments, **replaced):
        for function, result in ("synchronize", None), ("reset_peak_memory_stats", None), ("mem_get_info", (0, 0)):
            monkeypatch.setattr(torch.cuda, function, lambda result=result: result)
        monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 0)
        monkeypatch.setattr(torch, "compile", lambda function, **options: function)
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)  # scripts set it
        monkeypatch.setattr(measure, "DEVICE", "cpu")
        monkeypatch.setattr(measure, "_COPY_BYTES", 2**16)
        monkeypatch.setattr(measure, "as_graph", lambda call, times=1: call)
        monkeypatch.setattr(measure, "warm_caches", lambda function, jobs: [function(*job) for job in jobs])
        monkeypatch.setattr(measure, "timed_in_turns", lambda jobs: [job()() for job in jobs])
        monkeypatch.setattr(measure, "seconds", lambda call, calls, rounds=1: measure.back_to_back(call, list, 1))
        script = importlib.import_module(name)
        for attribute, value in replaced.items():
            monkeypatch.setattr(script, attribute, value)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), f"--results={tmp_path}", "--commit=abc"])
        script.main()
        (record,) = records.read(tmp_path)
        table = tables.TABLES[name]
        assert record.rows
        assert (record.benchmark, record.commit, record.versions["torch"]) == (name, "abc", torch.__version__)
        assert {*record.rows[0]} <= {table.group, *(column.field for column in (*table.key, *table.figures))}
        assert tables.markdown(name, [record]).count("\n|") >= len(record.rows) + 2
        return record

    if torch.cuda.is_available():
        pytest.skip("with a GPU, run the benchmarks themselves")
    return run


@pytest.fixture
def tiny_cases(monkeypatch):
    import measure

    monkeypatch.setattr(measure, "DEVICE", "cpu")
    import operator_cases as cases

    convolution = functools.partial(cases.convolution, 1, 8, 4, 4, 3)
    families = {
        "FC+FC+add": functools.partial(cases.fc_fc_add, 1, 8, int8=True),
        "softmax": functools.partial(cases.softmax, 2, 8),
        "concat": functools.partial(cases.concat, 1, 4, 2, 3),
        "quantized GEMM": functools.partial(cases.quantized_gemm, 32, 8, 8),
        "convolution": convolution,
    }
    assert families.keys() == cases.FAMILIES.keys()
    return {"FAMILIES": {name: [make] for name, make in families.items()}}, [("winograd", convolution)]


@pytest.fixture
def _tiny_torchvision(monkeypatch):
    def network(name=None):
        return torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3, 8), torch.nn.ReLU())

    models = SimpleNamespace(mobilenet_v2=network, get_model=network)
    monkeypatch.setitem(sys.modules, "torchvision", SimpleNamespace(models=models))


def test_models_are_compared_with_a_thread_on_each_of_16_cores(run_benchmark):
    record = run_benchmark("models", MODEL, "--steps", BATCHES=(1, 4), _BUDGET=1e-3)
    (row,) = record.rows
    assert row["speedup"] == pytest.approx(row["litert_one_thread_us"] / 16 / row["sample_us"], rel=1e-4)
    assert record.summary == pytest.approx({"files": 1, "geometric_mean": row["speedup"], "least": row["speedup"]})


@pytest.mark.parametrize("quick", [[], ["--quick"]])
@pytest.mark.usefixtures("_tiny_torchvision")
def test_mobilenet(run_benchmark, quick):
    def settings(path):
        return [(path, profile, "auto") for profile in ("reference", "xnnpack", "micro")]

    record = run_benchmark("mobilenet", MODEL, *quick, CALLS={1: 1}, settings=settings)
    assert [row["speedup"] is None for row in record.rows] == [bool(quick)] * 3


@pytest.mark.parametrize("quick", [[], ["--quick"]])
def test_untuned_networks_meet_the_faster_peer(run_benchmark, quick, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", SimpleNamespace(is_model="known".__eq__))
    paths = [shutil.copy(MODEL, tmp_path / f"{name}_a8w8.tflite") for name in ("known", "other")]
    rows = run_benchmark("untuned", *paths, "--batch-size", 2, *quick, original=lambda *_: lambda: 1e-9).rows
    assert [row["compiled_us"] == 1e-3 for row in rows] == [not quick, False]
    assert [row["speedup"] is None for row in rows] == [bool(quick)] * 2


@pytest.mark.parametrize("quick", [[], ["--quick"]])
def test_half_precision(run_benchmark, quick, tmp_path):
    writer = ModelWriter()
    x = writer.tensor((1, 16, 16, 3), "float32")
    writer.connect([x], [writer.operator("TANH", [x], writer.tensor((1, 16, 16, 3), "float32"))])
    (path := tmp_path / "float.tflite").write_bytes(writer.content())
    (row,) = run_benchmark("half_precision", path, *quick, BATCH=2).rows
    assert row["our_error"][1] < 1e-2
    assert (row["speedup"] is None) == bool(quick)


@pytest.mark.usefixtures("_tiny_torchvision")
def test_optimize(run_benchmark):
    rows = run_benchmark("optimize", "--networks", "small", "--batch-size", 1, 2).rows
    assert [(row["batch"], row["layout"]) for row in rows] == [
        (n, x) for n in (1, 2) for x in ("channels_last", "nchw")
    ]


def test_converted(run_benchmark, data):
    rows = run_benchmark("converted", data / "converted" / "bert_dyn8.tflite", MODEL, "--batch-size", 1).rows
    assert [row["family"] for row in rows] == ["8-bit", "Dynamic range", "In float16"]
    assert [row["error"] > 0 for row in rows] == [False, False, True]
    assert all(row["speedup"] for row in rows)


def test_training(run_benchmark):
    record = run_benchmark("training", MODEL, "--batch-size", 2, 3, "--pictures", 4)
    assert [row["pictures"] for row in record.rows] == [4, None]


def test_decoder(run_benchmark):
    from made_up_decoder import Sizes, write_decoder

    write_small = functools.partial(write_decoder, sizes=Sizes(2, 64, 64, 2, 1, 32, 64, 32))
    for row in run_benchmark("decoder", "--made-up", "--batch-sizes", 1, 2, write_decoder=write_small).rows:
        assert row["speedup"] == pytest.approx(row["tokens_per_second"] / row["litert_tokens_per_second"], rel=1e-4)


def test_cpu(run_benchmark):
    assert run_benchmark("cpu", MODEL).gpu is None


def test_loading(run_benchmark):
    assert [row["operators"] for row in run_benchmark("loading", "--operators", 4, 8).rows] == [4, 8]


def test_evaluation(run_benchmark):
    (row,) = run_benchmark("evaluation", MODEL, DIGITS / "two.png", "--images", 8, "--workers", 0).rows
    assert row["share"] == pytest.approx(row["eval_rate"] / min(row["decoding_rate"], row["model_rate"]), rel=1e-4)


def test_resources(run_benchmark, monkeypatch):
    for name in "TFLITE_GPU_OPS_CACHE", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH":
        monkeypatch.setenv(name, "")  # so that they are restored

    def here(*job):
        return sys.modules["resources"].measured(*job)

    assert len(run_benchmark("resources", MODEL, "--batch-size", 1, 2, in_a_new_process=here).rows) == 2


def test_operators(run_benchmark, tiny_cases):
    assert len(run_benchmark("operators", **tiny_cases[0], _SQUARE=8).rows) == 5


def test_algorithms(run_benchmark, tiny_cases):
    assert [row["dtype"] for row in run_benchmark("algorithms", ALGORITHMS=tiny_cases[1]).rows] == [
        "float32",
        "float16",
    ]


@pytest.mark.opencl
def test_opencl(run_benchmark):
    (row,) = run_benchmark("opencl", MODEL, "--steps", CALLS={2: 1}, _COPY_BYTES=2**16).rows
    assert row["speedup"] == pytest.approx(row["litert_one_thread_us"] / 16 / row["ours_us"], rel=1e-4)


@pytest.mark.opencl
def test_operators_on_opencl(run_benchmark, tiny_cases):
    record = run_benchmark("operators_on_opencl", **tiny_cases[0], products_per_microsecond=lambda: 1)
    assert len(record.rows) == 5


def test_tune_writes_a_kernel_for_each_tiling(monkeypatch):
    import tune

    monkeypatch.setattr(tune, "tgo", SimpleNamespace(load=load))
    trials = list(tune.trials([MODEL], [256], Target("nvidia", "90", 132)))
    assert any(len(trial.tilings) > 1 for trial in trials)
    for trial in trials:
        assert all(isinstance(trial.spec(tiling), KernelSpec) for tiling in trial.tilings)
