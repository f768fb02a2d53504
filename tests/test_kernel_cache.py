import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import diskcache
import pytest

from tflite_gpu_ops.backends import kernel_cache
from tflite_gpu_ops.backends.kernel_cache import cache_folder, cached


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setenv("TFLITE_GPU_OPS_CACHE", str(tmp_path / "cache"))
    return mock.Mock(return_value=b"code")


def test_each_description_is_built_once(build):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(cached, "abababab", [build] * 8)) == {b"code"}
    assert build.call_count == 2


@pytest.mark.parametrize("damage", [lambda stored: stored[:-1], lambda stored: ["a pickle"]])
def test_a_damaged_entry_is_built_again_and_nothing_is_unpickled(build, damage):
    cached("a", build)
    with diskcache.Cache(cache_folder()) as store:
        (key,) = store
        store[key] = damage(store[key])
    with mock.patch("pickle.load") as unpickle:
        assert [cached("a", build), cached("a", build)] == [b"code"] * 2
    assert build.call_count == 2
    unpickle.assert_not_called()


def test_a_damaged_database_starts_anew(build):
    cache_folder().mkdir(parents=True)
    (cache_folder() / "cache.db").write_bytes(b"no database" * 999)
    assert [cached("a", build), cached("a", build)] == [b"code"] * 2
    assert build.call_count == 1


def test_the_oldest_entries_go_when_the_cache_is_full(build, monkeypatch):
    monkeypatch.setattr(kernel_cache, "_MAX_BYTES", 2**20)
    build.side_effect = lambda: os.urandom(2**15)
    for number in range(100):
        cached(str(number), build)
    assert kernel_cache._store().volume() <= 2**20
    cached("99", build)
    assert build.call_count == 100
    cached("0", build)
    assert build.call_count == 101


def test_the_folder_may_be_deleted_while_it_is_in_use(build):
    cached("a", build)
    shutil.rmtree(cache_folder())
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(cached, "b", build).result() == cached("b", build) == b"code"


def test_a_folder_that_cannot_be_made_only_costs_time(build, tmp_path):
    (tmp_path / "cache").touch()
    assert cached("a", build) == b"code"
