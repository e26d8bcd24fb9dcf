"""`import caffe`, and pycaffe's module functions."""

import importlib
import subprocess
import sys

import pytest

import caffe
import caffelite


@pytest.mark.parametrize(
    "name", ["proto", "proto.caffe_pb2", "io", "draw", "coord_map", "layers", "net_spec", "_caffe", "pycaffe"]
)
def test_a_submodule_is_the_very_same_object(name):
    module = importlib.import_module(f"caffe.{name}")
    assert module is importlib.import_module(f"caffelite.{name}")
    assert module.__spec__.name == f"caffelite.{name}"


def test_a_missing_submodule_is_reported_under_its_own_name():
    with pytest.raises(ModuleNotFoundError, match=r"'caffe\.nothing'"):
        importlib.import_module("caffe.nothing")


def test_a_script_s_imports_work_in_a_fresh_process(tmp_path):
    script = """if True:
        from caffe.proto import caffe_pb2
        from caffe import layers as L, params as P
        from caffe._caffe import Blob, Solver
        from caffe.pycaffe import Net, SGDSolver
        import caffe.io
        caffe.log(f"{caffe.__version__} {L.ReLU().to_proto().layer[0].type} {P.Pooling.AVE} {caffe_pb2.TEST}")"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stderr.endswith("<string>:7] 1.0.0 ReLU 1 1\n")


def test_every_name_is_there():
    assert all(getattr(caffe, name) is getattr(caffelite, name) for name in caffelite.__all__)
    assert (caffe.has_nccl(), caffe.solver_count(), caffe.solver_rank()) == (True, 1, 0)


def test_the_timer_keeps_its_reading(monkeypatch):
    monkeypatch.setattr("caffelite.timer.perf_counter", iter([1, 3, 10, 11]).__next__)
    timer = caffe.Timer()
    assert timer.ms == 0
    timer.start()
    timer.stop()
    assert (timer.ms, timer.ms) == (2000, 2000)
    timer.start()
    assert timer.ms == 1000
