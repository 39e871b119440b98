"""Which device a run takes, and what `outcrop doctor` says of it."""

import ctypes
import json
import re
import subprocess

import pytest
import torch
from graphs import whole_pipeline, write_recipe
from typer.testing import CliRunner

from outcrop.pipeline import InputError
from outcrop.pipeline.base.sizes import GIB, MIB
from outcrop.pipeline.cli.commands import app
from outcrop.pipeline.memory import devices
from outcrop.pipeline.memory.resources import Resources
from outcrop.stages.kernels.reference.checks import CHECKS

CUDA = {"device": "cuda"}

GPU = devices.Gpu(0, "Any", 8 * GIB, 12)


@pytest.mark.parametrize(
    ("gpus", "built_for", "modules", "cause"),
    [
        ([], 12, True, "no NVIDIA GPU was found"),
        ([GPU], None, True, "torch was built without CUDA"),
        ([GPU], 13, True, "the driver runs up to 12"),
        ([GPU], 12, None, r"pip install 'outcrop\[cuda12\]'"),
    ],
)
def test_cuda_is_refused_and_auto_takes_the_cpu_with_the_cause(
    tmp_path, small, monkeypatch, gpus, built_for, modules, cause
):
    monkeypatch.setattr(devices, "visible_gpus", lambda: gpus)
    monkeypatch.setattr(devices, "torch_cuda", lambda: built_for)
    monkeypatch.setattr(devices, "find_spec", lambda name: modules)
    recipe = str(write_recipe(tmp_path, whole_pipeline(small.ingest), CUDA))
    refused = CliRunner().invoke(app, ["run", recipe])
    assert refused.exit_code == 2
    assert re.fullmatch(f"error: .*{cause}.*`device: cpu`.\n", refused.stderr)
    assert not (tmp_path / "test.store").exists()
    assert re.search(
        f"device cpu: .*{cause}", CliRunner().invoke(app, ["run", recipe, "--set=resources.device=auto"]).stderr
    )


def test_auto_spares_a_small_memory_and_an_absent_gpu_is_named(simulated):
    assert "`memory` is under" in str(devices.choose_device(Resources(memory="1GiB")))
    with pytest.raises(InputError, match="the only GPUs are cuda:0"):
        devices.choose_device(Resources(device="cuda:1"))


def test_gpus_are_listed_through_the_drivers_interface(tmp_path, monkeypatch):
    driver = """
#include <stdio.h>
int cuInit(unsigned flags) { return flags; }
int cuDriverGetVersion(int* version) { *version = 12080; return 0; }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* device, int ordinal) { *device = ordinal + 5; return 0; }
int cuDeviceGetName(char* name, int length, int device) { snprintf(name, length, "Card %d", device); return 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int device) { *bytes = (size_t)device << 33; return 0; }
"""
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", tmp_path / "driver.so", "-xc", "-"], input=driver, text=True)
    monkeypatch.setattr(ctypes, "CDLL", lambda name, load=ctypes.CDLL: load(tmp_path / "driver.so"))
    expected = [devices.Gpu(0, "Card 5", 40 * GIB, 12), devices.Gpu(1, "Card 6", 48 * GIB, 12)]
    assert devices.visible_gpus.__wrapped__() == expected


def test_the_installed_torch_is_read_without_importing_it():
    assert devices.torch_cuda() == (torch.version.cuda and int(torch.version.cuda.split(".")[0]))


def doctor(folder, *options):
    return CliRunner().invoke(app, ["doctor", "--json", "--scratch", str(folder), *options])


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr("outcrop.stages.train.device_checks.MEASURED_BYTES", MIB)


@pytest.mark.parametrize(("gpudirect", "path"), [(None, "compat"), ("working", "GPUDirect"), ("broken", "compat")])
def test_doctor_finds_the_io_path_by_trying_it(tmp_path, simulated, brief, gpudirect, path):
    simulated.gpudirect = gpudirect
    findings = json.loads(doctor(tmp_path).stdout)["findings"]
    assert path in findings["I/O path"] and next(iter(findings)) == "device"
    assert findings["device"] == "cuda:0" and findings["host to GPU"] > 0 and findings["aggregation"] is True
    assert not list(tmp_path.iterdir())


def test_doctor_names_a_wrong_kernel(tmp_path, brief, monkeypatch):
    assert doctor(tmp_path, "--device=cpu").exit_code == 0
    monkeypatch.setattr(
        "outcrop.stages.kernels.cpu.device.Cpu.sum_rows", lambda self, block, out: out.copy_(block[1:].sum(0))
    )
    answer = doctor(tmp_path, "--device=cpu")
    assert answer.exit_code == 1
    assert "failed: sums and products" in json.loads(answer.stdout)["error"]


def raising(*_):
    raise RuntimeError("out of order")


def test_doctor_reports_every_check_whatever_fails(tmp_path, simulated, brief, monkeypatch):
    monkeypatch.setitem(CHECKS, "maximum", [raising])
    for name in (
        "train.device_checks._speeds",
        "bfs.search_check.compare_with_scipy",
        "runtime.sampler.cuda.kernel_builder.translated",
    ):
        monkeypatch.setattr(f"outcrop.stages.{name}", raising)
    result = doctor(tmp_path)
    answer = json.loads(result.stdout)
    assert result.exit_code == 1 and result.stderr.endswith(f"error: {answer['error']}\n")
    assert set(answer["failures"]) == {"maximum", "disk speed", "link speed", "stage bfs", "sample node2vec"}
    for name, text in answer["failures"].items():
        assert "RuntimeError: out of order" in text and answer["findings"][name] is False
    passed = {name for name, value in answer["findings"].items() if value is True}
    assert passed >= {*CHECKS, "sparse product", "sample neighbor"} - {"maximum"}
    assert not list(tmp_path.iterdir())


def test_doctor_goes_on_when_the_device_does_not_open(tmp_path, monkeypatch):
    monkeypatch.setattr("outcrop.stages.train.device_checks.open_device", raising)
    result = doctor(tmp_path, "--device=cpu")
    answer = json.loads(result.stdout)
    assert result.exit_code == 1 and answer["findings"]["search"] is True
    assert "out of order" in answer["failures"].pop("opening the device")
    assert answer["failures"] == dict.fromkeys(CHECKS, "NOT RUN, since the device did not open")


def test_doctor_refuses_a_device_that_is_not_there(tmp_path, simulated):
    result = doctor(tmp_path, "--device=cuda:1")
    assert result.exit_code == 2 and "the only GPUs are cuda:0" in result.stderr
