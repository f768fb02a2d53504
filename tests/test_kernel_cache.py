from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from tflite_gpu_ops.backends.kernel_cache import cache_folder, cached


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setenv("TFLITE_GPU_OPS_CACHE", str(tmp_path / "cache"))
    return mock.Mock(return_value=b"code")


def test_each_description_is_built_once(build):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(cached, "abababab", [build] * 8)) == {b"code"}
    assert build.call_count == 2


def test_a_damaged_entry_is_built_again(build):
    cached("a", build)
    (entry,) = cache_folder().iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert [cached("a", build), cached("a", build)] == [b"code"] * 2
    assert build.call_count == 2


def test_a_folder_that_cannot_be_made_only_costs_time(build, tmp_path):
    (tmp_path / "cache").touch()
    assert cached("a", build) == b"code"
