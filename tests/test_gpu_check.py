"""`make gpu-check`, with programs that record their calls and fail."""

import os
import shutil
import subprocess

from graphs import ROOT


def failing_check(tmp_path, *steps):
    shutil.copytree(ROOT / ".ci", tmp_path / ".ci")
    (tmp_path / "stages").mkdir()
    for name in ("python", "compute-sanitizer"):
        (tmp_path / name).write_text('#!/bin/sh\necho "threads=$OMP_NUM_THREADS,$OPENBLAS_NUM_THREADS $*"\nexit 3\n')
        (tmp_path / name).chmod(0o755)
    variables = {"PYTHON": "python", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run([tmp_path / ".ci/gpu-check", *steps], env=variables, capture_output=True, text=True)
    assert done.returncode == 1
    return done.stdout.splitlines()


def test_every_step_runs_whatever_failed_and_only_the_tests_lose_their_threads(tmp_path):
    lines = failing_check(tmp_path)
    assert lines[-1].endswith(": install kernels doctor tests memcheck racecheck graphs benchmark")
    assert [line.split()[2] for line in lines if line.startswith("threads=1,1")] == ["pytest"]


def test_only_the_steps_named_run(tmp_path):
    assert failing_check(tmp_path, "benchmark", "doctor")[-1].endswith(" s: doctor benchmark")
