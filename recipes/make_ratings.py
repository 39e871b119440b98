"""Write a made-up table of ratings: python -m outcrop.recipes.make_ratings FOLDER"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

USERS, MOVIES, TASTES, EACH = 1000, 600, 4, 30
FIRST, LAST = np.datetime64("2024-01-01"), np.datetime64("2025-01-01")


def write(folder: Path) -> None:
    """Users watch what is popular, and what suits their taste. They give the latter more stars."""
    rng = np.random.default_rng(0)
    liking = rng.standard_normal((USERS, TASTES)) @ rng.standard_normal((TASTES, MOVIES))
    appeal = liking + rng.normal(0, 0.7, MOVIES) + rng.gumbel(size=liking.shape)
    users, movies = np.arange(USERS).repeat(EACH), np.argsort(-appeal)[:, :EACH].ravel()
    table = {
        "user_id": users + 1,
        "movie_id": movies + 1,
        "rating": (2 + liking[users, movies] / 2 + rng.normal(0, 0.5, len(users))).round().clip(1, 5).astype(int),
        "date": FIRST + rng.integers((LAST - FIRST).astype(int), size=len(users)),
    }
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "ratings.csv").open("xb") as file:
        pyarrow.csv.write_csv(pa.table(table), file)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
