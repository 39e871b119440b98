"""Write a made-up citation graph as two CSV files, for the tutorial: python -m outcrop.recipes.make_csv FOLDER"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

TOPICS, PAPERS, CITATIONS = np.array(["biology", "geology", "physics"]), 3000, 15_000


def write(folder: Path) -> None:
    rng, rows = np.random.default_rng(0), np.arange(PAPERS)
    ids, topics = np.array([f"paper-{row}" for row in rows]), rows % len(TOPICS)
    citing, cited = rng.integers(PAPERS, size=(2, CITATIONS))
    cited = np.where(rng.random(CITATIONS) < 0.7, cited - topics[cited] + topics[citing], cited)
    words = {word: rng.normal(topics == topic, 1).round(2) for topic, word in enumerate(["cell", "rock", "quark"])}
    labels = pa.array(TOPICS[topics], mask=rng.random(PAPERS) < 0.5)
    folder.mkdir(parents=True)
    pyarrow.csv.write_csv(pa.table({"src": ids[citing], "dst": ids[cited]}), folder / "edges.csv")
    pyarrow.csv.write_csv(pa.table({"id": ids, "label": labels, **words}), folder / "nodes.csv")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
