"""Sampling on the simulated GPU, and on a real one where there is one, gives the CPU's samples."""

import runpy
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from graphs import ROOT, arrays_of, preprocessing, run_stages

from outcrop.pipeline import InputError
from outcrop.stages.kernels.cuda.kernel_source import kernel_names
from outcrop.stages.kernels.hardware import Hardware
from outcrop.stages.runtime.sampler.algorithms import BUILT_IN
from outcrop.stages.runtime.sampler.cuda import kernel_builder, nvrtc

CUDA = {"device": "cuda"}
USERS = runpy.run_path(ROOT / "tests" / "user_algorithms.py")
SOME = {"starts": [0, 5, 1999, 1950, *range(10, 16)]}
CASES = [
    {"algorithm": "walk", "length": 12},
    {"algorithm": "node2vec", "length": 5, "p": 0.5, "q": 2, "weighted": True},
    {"algorithm": "metropolis_hastings", "length": 5},
    {"algorithm": "jump", "length": 5},
    {"algorithm": "restart", "length": 5, "weighted": True},
    {"algorithm": "multidimensional", "length": 5, "pool": 3},
    {"algorithm": "user_algorithms:scanned", "length": 3, "probability": 0.2, "weighted": True, **SOME},
    {"algorithm": "user_algorithms:pooled_scan", "length": 3, "pool": 2, **SOME},
    {"algorithm": "neighbor", "fanout": [60, 3], **SOME},
    {"algorithm": "neighbor", "fanout": [70, 2], "weighted": True, **SOME},
    {"algorithm": "layer", "fanout": [70, 9], **SOME},
    {"algorithm": "layer", "fanout": [37, 9], "replace": True, **SOME},
    {"algorithm": "layer", "fanout": [70, 9], "weighted": True, "replace": True, **SOME},
    {"algorithm": "forest_fire", "hops": 3, **SOME},
    {"algorithm": "snowball", "starts": [0, 1999, 9], "weighted": True},
    {"algorithm": "user_algorithms:biased", "fanout": [3, 2], **SOME},
    {"algorithm": "user_algorithms:by_layer", "fanout": [5, 40], **SOME},
]


@pytest.fixture(scope="module")
def sampled(tmp_path_factory):
    """Node 0's rows cross pages. Node 5 has 100 in-edges, so that draws collide. The last nodes are dead ends."""
    folder, rng = tmp_path_factory.mktemp("gpu"), np.random.default_rng(0)
    spokes = np.stack([np.zeros(5000, int), rng.integers(1900, size=5000)])
    fan = np.stack([np.arange(100), np.full(100, 5)])
    src, dst = np.hstack([rng.integers([[1900], [1960]], size=(2, 50_000)), spokes, spokes[::-1], fan, [[1999], [7]]])
    pq.write_table(pa.table({"src": src, "dst": dst, "w": (src + dst) % 5 * 0.9}), folder / "edges.parquet")
    shutil.copy(ROOT / "tests" / "user_algorithms.py", folder)
    stages = preprocessing({"edges": {"path": "edges.parquet", "weight": "w"}, "duplicates": "keep"}, parts=3)

    def sample(keys, resources):
        report = run_stages(folder, stages | {"drawn": {"use": "sample", "input": "tiles", **keys}}, resources)["drawn"]
        arrays = arrays_of(report)
        if "runs" in arrays:  # which are cut where a batch ends
            arrays["walks"] = np.c_[arrays["runs"][:, :3].repeat(arrays["runs"][:, 3], 0), arrays["sources"]]
        shutil.rmtree(report["path"])
        return arrays["walks"].tolist(), report["metrics"]

    sample_rows = {"rows": {"use": "sample", "input": "tiles", "algorithm": "walk", "length": 0, "weighted": True}}
    run_stages(folder, stages | sample_rows)
    return sample


@pytest.mark.parametrize("keys", CASES, ids=lambda keys: keys["algorithm"])
def test_the_gpu_gives_the_samples_of_the_cpu(sampled, gpu, monkeypatch, keys):
    expected, on_cpu = sampled(keys, {})
    found, held = sampled(keys, CUDA)
    assert found == expected and held["steps"] == on_cpu["steps"] > 0
    monkeypatch.setattr(Hardware, "memory", 0)
    found, paged = sampled(keys, CUDA)
    assert found == expected and paged["steps"] == held["steps"]
    assert 0 == on_cpu["peak_device_bytes"] < paged["peak_device_bytes"] < held["peak_device_bytes"]


@pytest.mark.parametrize("keys", [{"algorithm": "walk", "repeats": 20}, {"algorithm": "snowball", **SOME}], ids=str)
def test_device_memory_is_kept_to_or_refused(sampled, gpu, keys):
    with pytest.raises(InputError, match=r"minimum of 1MiB of `resources.device_memory`|minimum of 2MiB of"):
        sampled(keys, CUDA | {"device_memory": "300KiB"})
    assert sampled(keys, CUDA | {"device_memory": "2MiB"})[1]["peak_device_bytes"] <= 2 << 20


@pytest.mark.parametrize(
    ("name", "message"), [("negative", "negative or not"), ("too_high", "above its `most`"), ("jumping", "only a walk")]
)
def test_faults_are_named(sampled, gpu, name, message):
    with pytest.raises(InputError, match=message):
        sampled({"algorithm": f"user_algorithms:{name}", **SOME}, CUDA)


def test_auto_stays_on_the_cpu(sampled, simulated):
    assert sampled(CASES[0], {"device": "auto"})[1]["peak_device_bytes"] == simulated.most == 0


@pytest.mark.parametrize(
    ("algorithm", "capability"), [(BUILT_IN["node2vec"][0], (8, 0)), (USERS["biased"], (9, 0))], ids=["80", "90"]
)
def test_the_kernels_compile_around_python_functions_with_no_warning_and_no_spill(algorithm, capability):
    options = *kernel_builder.OPTIONS, "-Xptxas=-warn-spills", "-Xptxas=-warn-lmem-usage"
    cubin, warnings = nvrtc.compile_cubin(kernel_builder.whole_source(algorithm, "it"), capability, options)
    assert not warnings
    assert len(kernel_names(kernel_builder.HERE)) == 6
    assert all(f".text.{name}\0".encode() in cubin for name in kernel_names(kernel_builder.HERE))
    assert not any(f".text.{role}\0".encode() in cubin for role in kernel_builder.ROLES), "they are inlined"
