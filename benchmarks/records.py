"""Records of benchmark runs. A record is one JSON file: the rows of one run, and what they were measured on.

A row holds its own ratios, and no run adds to another's record. So a ratio never joins the times of two runs.
"""

import argparse
import importlib.metadata
import json
import os
import platform
import re
import subprocess
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parents[1]
PUBLISHED = ROOT / "benchmarks" / "results"
_PACKAGES = "triton", "ai-edge-litert"

Row = dict[str, Any]  # a figure that was not measured is None


@dataclass
class Record:
    benchmark: str
    date: str
    commit: str
    gpu: str | None
    cpu: str | None
    versions: dict[str, str]
    copy_bytes_per_second: float | None = None
    note: str | None = None
    summary: Row | None = None
    rows: list[Row] = field(default_factory=list)

    def save(self, folder: Path) -> Path:
        path = folder / f"{self.benchmark}-{datetime.fromisoformat(self.date):%Y%m%d-%H%M%S}.json"
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self), indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
        return path


def read(folder: Path = PUBLISHED) -> list[Record]:
    """The records in a folder, newest first."""
    records = [Record(**json.loads(path.read_text(encoding="utf-8"))) for path in sorted(folder.glob("*.json"))]
    return sorted(records, key=lambda record: datetime.fromisoformat(record.date), reverse=True)


def make_parser(description: str | None, compiles: bool = False) -> argparse.ArgumentParser:
    """A parser with the options of every benchmark. `compiles` says that torch.compile is a peer."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "benchmarks", help="the record's folder")
    parser.add_argument("--commit", help="the commit that is measured, for a copy without its git history")
    if compiles:
        parser.add_argument("--quick", action="store_true", help="leave out torch.compile, and the ratios to it")
    return parser


class Run:
    """A run under way. It saves its record after each row, so a run that is cut short keeps what it has."""

    def __init__(
        self, benchmark: str, options: argparse.Namespace, gpu: str | None, bandwidth: float | None = None
    ) -> None:
        date = datetime.now(UTC).isoformat(timespec="seconds")
        self.record = Record(benchmark, date, options.commit or _commit(), gpu, _cpu(), _versions(), bandwidth)
        self._folder = options.results
        print(f"The record is {self.record.save(self._folder)}")

    def add(self, **row: Any) -> None:
        row = {name: float(f"{value:.6g}") if isinstance(value, float) else value for name, value in row.items()}
        self.record.rows.append(row)
        self.record.save(self._folder)
        print(", ".join(f"{name} {value}" for name, value in row.items() if value is not None), flush=True)

    def summarize(self, **summary: Any) -> None:
        self.record.summary = summary
        self.record.save(self._folder)


def gpu_name() -> str | None:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def _commit() -> str:
    described = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True)
    if described.returncode:
        raise SystemExit("git does not know this copy's commit: pass --commit")
    return described.stdout.strip()


def _cpu() -> str:
    names = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(encoding="utf-8"), re.M)
    return f"{names[0] if names else platform.machine()} ({len(os.sched_getaffinity(0))} cores)"


def _versions() -> dict[str, str]:
    installed = {(x.name or "").replace("_", "-"): x.version for x in importlib.metadata.distributions()}
    return {"torch": str(torch.__version__)} | {name: installed[name] for name in _PACKAGES if name in installed}
