"""Join and encode two tables of mixed columns, beside pandas and scikit-learn doing the same in memory."""

import argparse
import json
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from harness import report, run_recipe, watch
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from outcrop.pipeline.base.sizes import GIB, MIB

GROUP_ROWS = 1 << 20
# Whether the ids are text, and the values of each table's four categories. One of 1,000 is capped.
CASES = {"integer ids": (False, (3, 5, 8, 12)), "text ids": (True, (3, 8, 20, 1000))}


def _columns(rng: np.random.Generator, count: int, prefix: str, sizes: tuple[int, ...]) -> dict[str, pa.Array]:
    """Return 15 columns: 8 of numbers, 4 of categories, 2 of true and false, and a time. Half have gaps."""
    values = [rng.normal(10.0**at, 10.0**at, count) for at in range(3)] + [rng.lognormal(5, 2, count) for _ in range(2)]
    values += [rng.integers(10**at, size=count) for at in (1, 2, 4)]
    for size in sizes:
        values.append(pa.array([f"kind-{at}" for at in range(size)]).take((size * rng.random(count) ** 3).astype(int)))
    values += [rng.random(count) < 0.3, rng.random(count) < 0.7]
    values.append(rng.integers(1.6e9, 1.7e9, count).astype("datetime64[s]"))
    gaps = (pa.array(rng.random(count) < 0.1 * (at % 2)) for at in range(len(values)))
    pairs = enumerate(zip(gaps, values, strict=True))
    return {f"{prefix}{at}": pc.if_else(gap, None, pa.array(each)) for at, (gap, each) in pairs}


def export(folder: Path, count: int, text_ids: bool, sizes: tuple[int, ...]) -> None:
    """The tables list the nodes in two random orders."""
    rng = np.random.default_rng(0)
    ids = pa.array(rng.permutation(count) * 7 + 10**9)
    ids = pc.binary_join_element_wise("acct", ids.cast(pa.string()), "-") if text_ids else ids
    pq.write_table(
        pa.table({end: ids.take(rng.integers(count, size=1000)) for end in ("src", "dst")}), folder / "edges"
    )
    for name, own in (("a", ids), ("b", ids.take(rng.permutation(count)))):
        columns = {"id": own, **_columns(rng, count, name, sizes)}
        if name == "a":
            columns["split"] = pa.array(["train", "val", "test"]).take(rng.choice(3, count, p=[0.6, 0.2, 0.2]))
            columns["label"] = rng.integers(2, size=count)
        pq.write_table(pa.table(columns), folder / f"{name}.parquet", row_group_size=GROUP_ROWS)


def peer(folder: Path) -> None:
    """Make the same features, a column at a time into one float32 matrix, and save nothing."""
    start = time.perf_counter()
    frame = pd.read_parquet(folder / "a.parquet").merge(pd.read_parquet(folder / "b.parquet"), "left", "id")
    train, blocks = (frame.pop("split") == "train").to_numpy(), []

    def add_scaled(values: np.ndarray) -> None:
        blocks.append(np.nan_to_num(StandardScaler().fit(values[train]).transform(values)).astype(np.float32))

    for name in frame.columns.drop(["id", "label"]):
        column = frame.pop(name)
        if (missing := column.isna()).any():
            blocks.append(missing.to_numpy()[:, None])
        if column.dtype.kind == "M":
            add_scaled(seconds := ((column - pd.Timestamp(0)).dt.total_seconds()).to_numpy()[:, None])
            angles = (2 * np.pi * (seconds / [86400, 7 * 86400, 365.2425 * 86400] % 1)).astype(np.float32)
            blocks += np.sin(angles), np.cos(angles)
        elif column.dtype.kind in "if":
            add_scaled(values := column.to_numpy(float)[:, None])
            if column[train].skew() > 2:
                add_scaled(np.log1p(values))
        elif isinstance(column.dropna().iloc[0], str):
            codes = pd.factorize(column)[0][:, None]  # far faster than handing scikit-learn the text
            encoder = OneHotEncoder(max_categories=64, handle_unknown="infrequent_if_exist", dtype=np.float32)
            blocks.append(encoder.fit(codes[train & ~missing]).transform(codes))
        else:
            blocks.append(column.to_numpy(np.float32, na_value=0)[:, None])
    features, first = np.zeros((len(train), sum(block.shape[1] for block in blocks)), np.float32), 0
    while blocks:
        block = blocks.pop(0)
        if isinstance(block, np.ndarray):
            features[:, first : first + block.shape[1]] = block
        else:
            rows, columns = block.nonzero()
            features[rows, first + columns] = 1
        first += block.shape[1]
    print(json.dumps({"seconds": time.perf_counter() - start, "features": features.shape[1]}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--disk", type=Path, default=Path.cwd(), help="where the tables and the store go meanwhile")
    arguments, rows = parser.parse_args(), []

    def call(code: str):
        return watch("-c", f"import sys; sys.path[0] = {str(Path(__file__).parent)!r}; from tables import *; {code}")

    stages = {"graph": {"use": "ingest", "edges": "edges", "nodes": ["a.parquet", "b.parquet"], "encode": "auto"}}
    for kind, case in CASES.items():
        with tempfile.TemporaryDirectory(dir=arguments.disk) as name:
            call(f"export(Path({name!r}), {arguments.rows}, *{case}); print(0)")
            ours = run_recipe(Path(name), stages, {"memory": GIB}, quiet=True)
            shutil.rmtree(Path(name) / "recipe.store")
            theirs = call(f"peer(Path({name!r}))")
        width, seconds = ours.answer["stages"]["graph"]["metrics"]["features"], theirs.answer["seconds"]
        assert width == theirs.answer["features"]
        figure = f"{ours.seconds:.1f} s against {seconds:.1f} s, {ours.seconds / seconds:.2f}"
        rows.append((f"{kind}, {width} features: time", figure, "at most 2", ours.seconds <= 2 * seconds))
        figure = f"{ours.peak_memory / MIB:.0f}MiB against {theirs.peak_memory / GIB:.1f}GiB"
        rows.append((f"{kind}: peak memory", figure, "1GiB", ours.peak_memory <= GIB))
    report(rows)


if __name__ == "__main__":
    main()
