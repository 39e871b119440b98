"""Write made-up tables of users, movies and studios: python -m outcrop.recipes.make_movies FOLDER"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

GENRES, MOVIES, USERS, STUDIOS, VIEWS = np.array(["comedy", "drama", "horror"]), 1500, 600, 30, 20_000


def write(folder: Path) -> None:
    rng, movies = np.random.default_rng(0), np.arange(MOVIES)

    def pick(count: int, genres: np.ndarray, loyalty: float) -> np.ndarray:
        """Draw ids, of which this share has the given genre as its own."""
        ids = rng.integers(count, size=len(genres))
        return np.where(rng.random(len(genres)) < loyalty, ids - ids % len(GENRES) + genres, ids)

    genres, watched = rng.integers(len(GENRES), size=MOVIES), rng.integers(MOVIES, size=VIEWS)
    tables = {
        "movies": {
            "movie_id": movies,
            "label": pa.array(GENRES[genres], mask=rng.random(MOVIES) < 0.2),
            "hours": rng.normal(1.7 + 0.1 * genres, 0.3).round(2),
        },
        "watched": {"user_id": pick(USERS, genres[watched], 0.6), "movie_id": watched},
        "made": {"studio_id": pick(STUDIOS, genres, 0.4), "movie_id": movies},
    }
    folder.mkdir(parents=True)
    for name, columns in tables.items():
        pyarrow.csv.write_csv(pa.table(columns), folder / f"{name}.csv")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
