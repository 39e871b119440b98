"""The regather schedule's cache, its traffic and its memory."""

import re
from collections import Counter
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from graphs import run_stages, whole_pipeline, write_recipe
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from outcrop.pipeline import InputError
from outcrop.pipeline.cli.commands import app
from outcrop.stages.runtime.planner.arena import MOST_WAVES
from outcrop.stages.runtime.schedules.cache import BlockUses, Cache

NODES, HIDDEN, CLASSES = 20_000, 64, 8
GAT = {"name": "gat", "heads": 4, "layers": 3, "hidden": HIDDEN}
USER = {"class": "user_models:Plain", "args": {"widths": [16, HIDDEN, HIDDEN, CLASSES]}}


def serve(needed, capacity, batch, ahead=0):
    """Run the cache over a source whose record is its block's number, and check what it serves.

    A read spoils its place at once, and ends only when it is waited for. Return the counts, with the reads that a wave
    started itself as `late`.
    """

    def fetch(block, staging):
        staging.rest[0] = -1
        graph.counts.update(reads=1, late=visiting)
        return [staging.rest], [partial(staging.rest.fill, block)]

    def wait(reads):
        graph.counts.update(ended=len([read() for read in reads]))

    graph = SimpleNamespace(counts=Counter(), after_kernels=nullcontext, before_kernels=wait)
    subset = SimpleNamespace(firsts=np.arange(needed.shape[1] + 1))
    source = SimpleNamespace(in_memory=bool, staging_bytes=lambda: 1, subset=subset, fetch=fetch)
    cache = Cache(graph, source, np.zeros(capacity, int), BlockUses.collect(needed, needed.shape[1]), batch)
    for wave, row in enumerate(needed):
        served, visiting = [], True
        for held, _ in cache.visit(wave, np.flatnonzero(row), halves=bool(ahead)):
            visiting = False
            cache.read_ahead(ahead)
            served, visiting = served + [each.records[0][0] for each in held], True
        assert sorted(served) == np.flatnonzero(row).tolist()
        visiting = False
        cache.read_ahead(ahead)
    cache.close()
    counts = graph.counts
    assert counts["cache_hits"] + counts["cache_misses"] == needed.sum()
    assert counts["reads"] == counts["ended"] == counts["cache_misses"]
    return counts


def misses(*given):
    return serve(*given)["cache_misses"]


@given(
    st.integers(1, 12),
    st.integers(1, 30),
    st.sampled_from([None, 1, 3]),
    st.sampled_from([0.1, 0.5]),
    st.integers(0, 9),
)
def test_each_wave_is_served_each_record_once(capacity, blocks, batch, share, seed):
    needed = np.random.default_rng(seed).random((20, blocks)) < share
    count = misses(needed, capacity, batch)
    assert count == needed.any(0).sum() or (capacity < blocks and count > needed.any(0).sum())
    assert misses(needed, capacity, batch, 2) == misses(needed, capacity, batch, 99) == count


@pytest.mark.parametrize("needed", [np.ones((10, 30), bool), np.eye(10, dtype=bool).repeat(8, 1)])
def test_only_the_first_reads_are_not_started_ahead(needed):
    late, ahead = (serve(needed, 8, 8, most) for most in (0, 8))
    assert late["late"] == late["reads"] >= 80
    assert ahead["late"] == 4


def test_eviction_by_next_use_hits_on_cycles_where_lru_never_would():
    assert misses(np.ones((10, 12), bool), 8, None) == 12 + 9 * 4
    assert misses(np.tile(np.eye(5, dtype=bool), (4, 1)), 4, 1) == 8  # Belady's count


@pytest.mark.parametrize("waves", [1, MOST_WAVES, MOST_WAVES + 1, 5 * MOST_WAVES])
def test_the_table_of_needs_has_one_size_and_loses_no_block(waves):
    needed = np.random.default_rng(0).random((waves, 30)) < 0.05
    needs = BlockUses.collect(needed, 30)
    assert needs.bits.shape == (MOST_WAVES, 4) and (needs.waves_per_row == 1) == (waves <= MOST_WAVES)
    for wave in range(waves):
        sharing = needed[wave - wave % needs.waves_per_row :][: needs.waves_per_row]
        assert needs.of(wave).tolist() == np.flatnonzero(sharing.any(0)).tolist()
        assert not needs.distances(wave - 1)[needed[wave]].any()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("random")


def stages(model):
    graph = {"use": "generate", "kind": "rmat", "nodes": NODES, "edges": 40_000, "features": 16, "classes": CLASSES}
    return whole_pipeline({}, model, parts=16, epochs=1, eval_every=0) | {"graph": graph | {"undirected": True}}


@pytest.mark.parametrize("model", [GAT, USER], ids=["gat", "user"])
@pytest.mark.parametrize(("buffers", "fits"), [("16MiB", True), ("4MiB", False)])
def test_writes_are_bounded_by_the_activations_and_their_gradients(folder, model, buffers, fits):
    reports = run_stages(folder, stages(model), {"buffers": buffers}, stages=["model"], force=["model"])
    themselves, expansion = 2 * 4 * NODES * (2 * HIDDEN + CLASSES), reports["parts"]["metrics"]["expansion"]
    assert 0 < reports["model"]["metrics"]["bytes_written"] <= themselves * (1.1 if fits else expansion + 1)


def test_plan_shows_each_layers_schedule_and_traffic(tmp_path):
    model = {"class": "user_models:Net", "args": {"features": 16, "classes": CLASSES, "layers": ["gcn", "squashed"]}}
    shown = CliRunner().invoke(app, ["plan", str(write_recipe(tmp_path, stages(model), {"buffers": "4MiB"}))]).stdout
    for layer in (r"convs.0 \(GCNConv\): slab", r"convs.1 \(Squashed\): regather"):
        assert re.search(rf"layer {layer} schedule; reads about [\d.]+.iB and writes", shown)


def test_a_hub_too_large_for_memory_is_refused_with_the_figure(tmp_path):
    count = 200_000
    np.save(tmp_path / "edges.npy", np.stack([np.arange(count), np.zeros(count, int)]))
    np.save(tmp_path / "features.npy", np.ones((count, 1), np.float32))
    np.save(tmp_path / "labels.npy", np.arange(count) % 2)
    files = {key: f"{key}.npy" for key in ("edges", "features", "labels")} | {"split": {"train": 0.5}}
    model = {"class": "user_models:Plain", "args": {"widths": [1, 2048, 2]}}
    with pytest.raises(InputError, match=r"minimum of \d+MiB of `resources.memory`.*200,000 in-edges"):
        run_stages(tmp_path, whole_pipeline(files, model), {"memory": "4GiB"})
