"""Write made-up exports of a bank's warehouse, for the tutorial: python -m outcrop.recipes.make_tables FOLDER

Whether an account is fraudulent depends on its country, its balance, the hour at which it was opened, and whether its
owner's age is known. The folder `tomorrow` has the accounts a day later, with no labels.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

COUNTRIES = np.array(["BR", "DE", "FR", "IN", "JP", "NA", "NG", "US"])
RISKS = np.array([1.5, -1.5, 0, 1, -1, -1.5, 1.5, 0])
PRODUCTS = [[], ["card"], ["card", "loan"], ["savings"], ["card", "savings"]]
FIRST_DAY, DAY = np.datetime64("2022-01-01T00:00:00"), 86_400


def make_tables(count: int, seed: int = 0) -> dict[str, pa.Table]:
    rng, ids = np.random.default_rng(seed), np.array([f"acct-{number:06}" for number in range(count)])
    country, size, no_age = rng.integers(len(COUNTRIES), size=count), rng.normal(size=count), rng.random(count) < 0.3
    opened = rng.integers(730 * DAY, size=count)
    risk = RISKS[country] + 1.2 * size + 2 * no_age + 1.5 * np.cos(2 * np.pi * opened / DAY) - 1.5
    accounts = {
        "account_id": ids,
        "email": np.char.add(ids, "@example.com"),
        "country": COUNTRIES[country],
        "balance": np.exp(9 + 2 * size).round(2),
        "opened_at": FIRST_DAY + opened,
    }
    profiles = {
        "account_id": ids,
        "age": pa.array(rng.integers(18, 80, count), mask=no_age),
        "verified": rng.random(count) < 0.8,
        "products": [PRODUCTS[at] for at in rng.integers(len(PRODUCTS), size=count)],
    }
    labels = {"account_id": ids, "is_fraud": rng.logistic(risk) > 0}
    payers, payees = rng.choice([*ids, *(f"closed-{number}" for number in range(count // 100))], (2, 5 * count))
    transfers = {"from_account": payers, "to_account": payees, "amount": rng.lognormal(4, 1, 5 * count).round(2)}
    return {
        "accounts": pa.table(accounts),
        "profiles": pa.table(profiles).take(rng.permutation(count)),
        "labels": pa.table(labels).take(rng.permutation(count)[: count * 4 // 5]),
        "transfers": pa.table(transfers),
    }


def write(folder: Path, count: int = 10_000) -> None:
    today, tomorrow = make_tables(count), make_tables(count + count // 20, seed=1)
    (folder / "tomorrow").mkdir(parents=True)
    pyarrow.csv.write_csv(today.pop("labels"), folder / "labels.csv")
    for name, table in today.items():
        pyarrow.parquet.write_table(table, folder / f"{name}.parquet")
    # The next export has its columns in another order, a new country, and gaps where there were none.
    accounts = tomorrow["accounts"].to_pydict()
    accounts["country"][-10:], accounts["balance"][-5:] = ["MX"] * 10, [None] * 5
    tomorrow["accounts"] = pa.table(dict(reversed(accounts.items())))
    for name in today:
        pyarrow.parquet.write_table(tomorrow[name], folder / "tomorrow" / f"{name}.parquet")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
