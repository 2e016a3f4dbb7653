"""Local worker processes and Dask clusters."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

import psutil
import pytest
from distributed import LocalCluster
from factories import read_features, run_expecting_error

import qulymph
from qulymph.data.synthetic.rendering import save_slide
from qulymph.progress import ignore_progress
from qulymph.runtime.executors import WorkerPool
from qulymph.runtime.local_workers import run_in_processes

EXIT_AFTER_FIRST_RESULT = """
import os
from qulymph.runtime.executors import WorkerPool
jobs = [lambda progress: os.getpid()] * 2
for _, worker_pid in WorkerPool("cpu", 2).run_jobs(jobs, 1, None):
    print(worker_pid, flush=True)
    os._exit(0)
"""


@pytest.fixture
def slide_directory(pixels, tmp_path):
    """Twenty small, distinct slides."""
    directory = tmp_path / "slides"
    directory.mkdir()
    for index in range(20):
        save_slide(directory / f"{index:02}.tif", pixels[300 + index : 600, 300:600])
    return directory


def list_child_processes():
    """Return all descendants but the resource trackers, which last as long as the interpreter."""
    descendants = psutil.Process().children(recursive=True)
    return [child for child in descendants if "resource_tracker" not in " ".join(child.cmdline())]


def run_locally(jobs, on_worker_death=None):
    return dict(WorkerPool("cpu", 2).run_jobs(jobs, 1, ignore_progress, on_worker_death))


def test_cluster_that_loses_a_worker_gives_the_serial_results(slide_directory, tmp_path):
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        address = cluster.scheduler_address
        command = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--nthreads=1"]
        command += ["--no-nanny", "--no-dashboard", "--host=127.0.0.1"]
        workers = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(2)]

        def kill_first_worker(stage, done, total):
            if (stage, done) == ("Slides", 8):
                workers[0].kill()

        try:
            results = qulymph.annotate(
                slide_directory, out=tmp_path / "a", scheduler=address, progress=kill_first_worker
            )
            assert [worker.poll() is None for worker in workers] == [False, True]
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    expected = qulymph.annotate(slide_directory, out=tmp_path / "b", redo=True)
    assert [result.summary for result in results] == [result.summary for result in expected]
    assert read_features(tmp_path / "a", "??/cells*") == read_features(tmp_path / "b", "??/cells*")


def test_local_workers_name_a_damaged_slide_and_leave_no_process(slide_directory, tmp_path):
    (slide_directory / "07.tif").write_bytes(b"")
    initial_processes = list_child_processes()
    options = "--out", tmp_path / "out", "--workers", 2
    assert "07.tif" in run_expecting_error("annotate", slide_directory, *options)
    assert len(list(tmp_path.glob("out/*/summary.json"))) == 19
    assert list_child_processes() == initial_processes


def test_repeated_local_pools_return_every_result():
    for _ in range(4):
        assert run_locally([callable] * 5) == dict.fromkeys(range(5), True)


def test_job_is_resubmitted_after_its_worker_dies(tmp_path):
    def exit_on_first_attempt(marker_file, progress):
        if not marker_file.exists():
            marker_file.touch()
            os._exit(9)
        return marker_file.name

    jobs = [partial(exit_on_first_attempt, tmp_path / name) for name in "abc"]
    assert run_locally(jobs) == {0: "a", 1: "b", 2: "c"}


def test_job_that_always_kills_its_worker_fails_alone():
    jobs = [callable, lambda progress: os._exit(9), callable]
    results = run_locally(jobs, lambda index, reason: reason)
    assert "workers died" in results.pop(1)
    assert results == {0: True, 2: True}
    with pytest.raises(qulymph.QulymphError, match="workers died"):
        run_locally(jobs)


def test_error_in_a_job_propagates_and_kills_running_workers():
    def raise_error(progress):
        raise qulymph.QulymphError("invalid input")

    initial_processes = list_child_processes()
    with pytest.raises(qulymph.QulymphError, match="invalid input"):
        run_locally([lambda progress: time.sleep(3600), raise_error, callable])
    assert list_child_processes() == initial_processes


def test_local_workers_get_one_gpu_each_and_print_nothing(tmp_path, capfd):
    def get_gpu_id(progress):
        """Wait for the other job, so that the two run in different processes."""
        gpu_id = os.environ["CUDA_VISIBLE_DEVICES"]
        os.write(1, b"worker output")
        (tmp_path / gpu_id).touch()
        deadline = time.monotonic() + 60
        while len(list(tmp_path.iterdir())) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        return gpu_id

    results = dict(run_in_processes([get_gpu_id] * 2, 2, ["3", "5"]))
    assert sorted(results.values()) == ["3", "5"]
    assert "worker output" not in capfd.readouterr().out


def test_local_worker_exits_when_its_parent_is_killed():
    command = [sys.executable, "-c", EXIT_AFTER_FIRST_RESULT]
    output = subprocess.run(command, capture_output=True, timeout=120, check=True).stdout
    deadline = time.monotonic() + 30
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(int(output)).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.1)
