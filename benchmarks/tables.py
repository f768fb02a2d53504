"""Markdown tables of benchmark records."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from records import Record, Row


class Column(NamedTuple):
    field: str
    title: str
    form: str = ""  # a number's format; a column without one holds text
    has_mean: bool = False


class Table(NamedTuple):
    key: Sequence[Column]  # says which case a row is
    figures: Sequence[Column]
    group: str | None = None  # the field for each of whose values there is a table


_MODEL = Column("model", "Model")
_BATCH = Column("batch", "Batch", "d")
_BACKEND = Column("backend", "Back end")
_OURS = Column("ours_us", "Ours, µs", ",.0f")
_FLOOR = Column("floor_us", "Floor, µs", ",.0f")
_SHAPE = Column("shape", "Shape")

TABLES = {
    "untuned": Table(
        [_MODEL, _BATCH],
        [_OURS, Column("compiled_us", "Compiled, µs", ",.0f"), _FLOOR, Column("speedup", "Speed-up", ".2f", True)],
    ),
    "mobilenet": Table(
        [_MODEL, Column("profile", "Profile"), _BACKEND, _BATCH],
        [_OURS, Column("compiled_us", "Compiled, µs", ",.0f"), Column("speedup", "Speed-up", ".2f"), _FLOOR],
    ),
    "resources": Table(
        [_MODEL, _BACKEND, _BATCH],
        [
            Column("cold_seconds", "First result, cold caches, s", ".1f"),
            Column("warm_seconds", "Warm caches, s", ".1f"),
            Column("memory_mb", "GPU memory, MB", ",.0f"),
            Column("sample_us", "µs a sample", ".1f"),
        ],
    ),
    "cpu": Table(
        [_MODEL, Column("threads", "Our threads", "d")],
        [Column("ours_ms", "Ours, ms", ",.0f"), Column("litert_ms", "LiteRT's reference kernels, ms", ",.0f")],
    ),
    "models": Table(
        [_MODEL],
        [
            Column("single_us", "Batch 1, µs", ",.0f"),
            Column("best_batch", "Best batch", "d"),
            Column("sample_us", "µs a sample", ",.2f"),
            Column("peak_mb", "Peak MB", ",.0f"),
            Column("litert_one_thread_us", "LiteRT on one core, µs", ",.1f"),
            Column("speedup", "vs 16 cores", ",.1f"),
            Column("times_the_floor", "Times the floor", ",.1f"),
        ],
    ),
    "half_precision": Table(
        [_MODEL],
        [
            _OURS,
            Column("compiled_us", "Compiled", ",.0f"),
            Column("float32_us", "Ours in float32", ",.0f"),
            Column("floor_us", "Floor", ",.0f"),
            Column("speedup", "Speed-up", ".2f", has_mean=True),
            Column("our_error", "Our error: mean, largest", ".0e"),
            Column("compiled_error", "Compiled's", ".0e"),
        ],
    ),
    "converted": Table(
        [_MODEL, _BATCH],
        [
            _OURS,
            Column("compiled_us", "Compiled, µs", ",.0f"),
            _FLOOR,
            Column("speedup", "Speed-up", ".2f", has_mean=True),
            Column("error", "Largest error", ".0e"),
        ],
        group="family",
    ),
    "optimize": Table(
        [Column("network", "Network"), Column("layout", "Layout"), _BATCH],
        [
            Column("called_ours_us", "Called: ours, µs", ",.0f"),
            Column("called_eager_us", "Called: eager", ",.0f"),
            Column("called_speedup", "Called: vs eager", ".2f"),
            _OURS,
            Column("eager_us", "Eager", ",.0f"),
            Column("compiled_us", "Compiled", ",.0f"),
            Column("speedup_over_eager", "vs eager", ".2f"),
            Column("speedup", "vs compiled", ".2f"),
        ],
    ),
    "eager": Table(
        [Column("case", "Call"), Column("dtype", "Type")],
        [
            Column("ours_us", "Ours, µs", ".1f"),
            Column("eager_us", "torch", ".1f"),
            Column("speedup", "Speed-up", ".2f"),
        ],
    ),
    "decoder": Table(
        [_MODEL, _BATCH],
        [
            Column("tokens_per_second", "Ours, in place", ",.0f"),
            Column("copying_tokens_per_second", "Copying the caches", ",.0f"),
            Column("litert_tokens_per_second", "LiteRT on 16 cores", ",.0f"),
            Column("speedup", "Speed-up", ".1f"),
            Column("bandwidth_tokens_per_second", "Bandwidth allows", ",.0f"),
            Column("error", "Largest error", ".0e"),
        ],
    ),
    "evaluation": Table(
        [_MODEL, Column("on_gpu", "On the GPU"), Column("workers", "Workers", "d"), Column("images", "Images", ",d")],
        [
            Column("peak_gb", "Peak memory, GB", ".1f"),
            Column("eval_rate", "`eval`", ",.0f"),
            Column("speedup", "Speed-up", ".2f"),
            Column("changed", "Results that change", ".0%"),
            Column("decoding_rate", "Decoding alone", ",.0f"),
            Column("model_rate", "The model alone", ",.0f"),
            Column("share", "Share of the slower", ".0%"),
        ],
    ),
    "training": Table(
        [_MODEL, _BATCH],
        [
            Column("ours_ms", "A training step, ms", ".1f"),
            Column("eager_ms", "In float, eager", ".1f"),
            Column("ratio", "Ratio", ".2f"),
            Column("pictures", "Pictures", ",d"),
            Column("diagnose_seconds", "`diagnose`, s", ".1f"),
            Column("peak_mb", "Peak MB", ",.0f"),
            Column("fourfold_peak_mb", "With four times as many", ",.0f"),
        ],
    ),
    "loading": Table(
        [Column("operators", "Operators", ",d")],
        [Column("load_seconds", "`load`, s", ".2g"), Column("first_call_seconds", "First call, s", ".2g")],
    ),
    "operators": Table(
        [_SHAPE],
        [
            Column("ours_us", "Ours", ".1f"),
            Column("eager_us", "Eager", ".1f"),
            Column("compiled_us", "Compiled", ".1f"),
            Column("floor_us", "Floor", ".1f"),
            Column("speedup_over_eager", "vs eager", ".2f", has_mean=True),
            Column("speedup", "vs compiled", ".2f", has_mean=True),
            Column("host_us", "Host: ours, eager", ".0f"),
        ],
        group="family",
    ),
    "algorithms": Table(
        [Column("shape", "Convolution"), Column("dtype", "Type")],
        [
            Column("generic_us", "Generic", ".1f"),
            Column("other", "Other"),
            Column("other_us", "Its time", ".1f"),
            Column("chosen", "`auto` takes"),
        ],
    ),
    "opencl": Table(
        [_MODEL, _BATCH],
        [
            _OURS,
            Column("litert_one_thread_us", "LiteRT on one core, µs", ",.0f"),
            Column("speedup", "vs 16 cores", ".2f"),
            Column("litert_interpreter_us", "One interpreter, µs", ",.0f"),
            Column("speedup_over_interpreter", "vs one interpreter", ".3g"),
            _FLOOR,
        ],
    ),
    "operators_on_opencl": Table(
        [Column("family", "Family"), _SHAPE],
        [
            Column("opencl_us", "OpenCL", ".1f"),
            Column("clblast_us", "CLBlast", ".1f"),
            Column("eager_us", "Eager torch", ".1f"),
            Column("floor_us", "Floor", ".1f"),
        ],
    ),
}


def markdown(benchmark: str, records: Sequence[Record]) -> str:
    """A benchmark's tables, newest first. Each run has its own, without the rows that a later run measured again."""
    table = TABLES[benchmark]
    later: list[Row] = []
    parts = []
    for record in (record for record in records if record.benchmark == benchmark):
        rows = [row for row in record.rows if not any(_replaces(new, row, table) for new in later)]
        later += record.rows
        if rows:
            parts += [caption(record), *_tables(table, rows)]
    return "\n\n".join(parts)


def caption(record: Record) -> str:
    gpu = record.gpu
    if gpu and record.copy_bytes_per_second:
        gpu += f", copying at {record.copy_bytes_per_second / 1e12:.1f} TB/s"
    versions = ", ".join(f"{name} {version}" for name, version in record.versions.items())
    return f"*{'; '.join(filter(None, (gpu, record.cpu, versions, f'commit {record.commit}')))}.*"


def _replaces(new: Row, old: Row, table: Table) -> bool:
    """A row that leaves out a peer does not replace one that has it."""
    key = filter(None, (table.group, *(column.field for column in table.key)))
    left_out = (name for name, value in new.items() if value is None)
    return all(new.get(name) == old.get(name) for name in key) and all(old.get(name) is None for name in left_out)


def _tables(table: Table, rows: Sequence[Row]) -> Iterator[str]:
    for name, group in itertools.groupby(rows, lambda row: row.get(table.group)):
        some = list(group)
        columns = [x for x in (*table.key, *table.figures) if any(row.get(x.field) is not None for row in some)]
        lines = [
            _line([name or columns[0].title, *(column.title for column in columns[1:])]),
            "|" + "".join("--:|" if column.form else "---|" for column in columns),
            *(_line([_cell(row.get(column.field), column.form) for column in columns]) for row in some),
        ]
        if any(column.has_mean for column in columns):
            cells = (_mean(column, some) for column in columns[1:])
            lines.append(_line(["geometric mean", *cells]))
        yield "\n".join(lines)


def _mean(column: Column, rows: Sequence[Row]) -> str:
    if not column.has_mean:
        return ""
    mean = statistics.geometric_mean(row[column.field] for row in rows)
    return f"**{mean:{column.form}}**"


def _cell(value: object, form: str) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return value.replace("|", r"\|")
    if isinstance(value, list):
        return ", ".join(_cell(part, form) for part in value)
    text = format(value, form).replace("0e+00", "0")
    return "<1" if text == "0" and value else text


def _line(cells: Sequence[str]) -> str:
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in cells)
