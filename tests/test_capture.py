"""A stream is captured only while that can disturb no other thread."""

import contextlib
import sys
import threading
from unittest import mock

import pytest
import tqdm

from tflite_gpu_ops.runtime import capture
from tflite_gpu_ops.runtime.plan import Plan
from tflite_gpu_ops.runtime.stream_order import GpuStreamOrder


@pytest.fixture(autouse=True)
def _only_this_tests_threads(monkeypatch):
    """pytest's plugins have threads of their own."""
    frames = sys._current_frames
    theirs = frames().keys() - {threading.get_ident()}
    monkeypatch.setattr(sys, "_current_frames", lambda: {n: x for n, x in frames().items() if n not in theirs})


@contextlib.contextmanager
def another_thread():
    stop = threading.Event()
    thread = threading.Thread(target=stop.wait)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_a_progress_bars_thread_does_not_count():
    monitor = tqdm.TMonitor(tqdm.tqdm, 60)
    try:
        assert capture.is_alone()
        with another_thread():
            assert not capture.is_alone()
    finally:
        monitor.exit()


def test_a_plan_is_captured_once_the_other_threads_have_ended():
    order, step = GpuStreamOrder.__new__(GpuStreamOrder), mock.Mock()
    order.records, order._capturer = True, mock.Mock()
    plan = Plan([], [[step]], [])
    with another_thread():
        plan.record(order, list)
        assert not plan.wants_recording(order)
        order._capturer.capture.assert_not_called()
    assert plan.wants_recording(order)
    plan.record(order, list)
    order._capturer.capture.assert_called_once_with([step])
    assert not plan.wants_recording(order)
