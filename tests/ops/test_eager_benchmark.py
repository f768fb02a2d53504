"""benchmarks/eager.py still runs: here on the CPU, at tiny sizes."""

import sys

import eager
import records
import torch


def test_each_case_is_checked_and_recorded(monkeypatch, tmp_path):
    tiny = {
        "DEVICE": "cpu",
        "CHANNELS": 4,
        "SIDE": 4,
        "FEATURES": 8,
        "REPLAYED_BATCH": 2,
        "NCHW_LAYERS": [(5, 3, 4, 3, 2)],
    }
    timers = {"seconds_in_turns": lambda timed, **_: [1e-6, 1e-6], "replayed_seconds": lambda call: 1e-6}
    for name, value in (tiny | timers).items():
        monkeypatch.setattr(eager, name, value)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)  # the script sets it
    monkeypatch.setattr(sys, "argv", ["eager", f"--results={tmp_path}", "--commit=abc"])
    eager.main()
    (record,) = records.read(tmp_path)
    assert [row["dtype"] for row in record.rows] == ["float32", *["float16"] * 4, "float32"]
