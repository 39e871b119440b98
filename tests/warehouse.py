"""Tables with columns of every type, and the same prepared with pandas and scikit-learn."""

import numpy as np
import pandas as pd
from sklearn.preprocessing import MultiLabelBinarizer, OneHotEncoder, StandardScaler

EDGES = {"edges.csv": "src,dst\n0,1\n"}


def mixed_frame(count=300, seed=0):
    rng = np.random.default_rng(seed)

    def with_gaps(values):
        return pd.Series(list(values)).where(rng.random(count) > 0.2)

    return pd.DataFrame(
        {
            "id": np.arange(count),
            "label": rng.integers(2, size=count),
            "split": rng.choice(["train", "val", "test"], count),
            "age": with_gaps(rng.integers(18, 80, count)),
            "serial": 1e12 + rng.normal(size=count).round(3),
            "amount": rng.lognormal(8, 2, count).round(2),
            "country": with_gaps(rng.choice(["DE", "NA", "Côte d'Ivoire", "Portland, OR"], count)),
            "zip": with_gaps(rng.choice([10115, 75001, 94107], count)),
            "active": with_gaps(rng.random(count) < 0.3).astype("boolean"),
            "seen": with_gaps(pd.to_datetime(rng.integers(1.6e9, 1.7e9, count), unit="s")),
            "tags": [
                sorted(rng.choice(["a", "b c", "d"], rng.integers(4), replace=False).tolist()) for _ in range(count)
            ],
            "vector": rng.normal(5, 3, (count, 3)).round(4).tolist(),
            "email": [f"user{number}@example.com" for number in range(count)],
            "note": [f"Called on day {number}, and left a message" for number in range(count)],
        }
    )


def joined_tables(folder, count):
    """Write tables that need every task of a join and of an encoding, and return the keys of `ingest`."""
    frame, rng = mixed_frame(count), np.random.default_rng(0)
    frame[["id", "age", "country", "email"]].to_parquet(folder / "first.parquet")
    frame[["id", "amount", "seen", "tags", "vector"]].sample(frac=0.9, random_state=0).to_parquet(
        folder / "more.parquet"
    )
    frame[["id", "amount", "serial", "split"]].sample(frac=0.5, random_state=0).to_csv(
        folder / "targets.csv", index=False
    )
    ends = {end: rng.integers(count + 10, size=count) for end in ("src", "dst")}
    pd.DataFrame(ends | {"how": frame.country}).to_csv(folder / "links.csv", index=False)
    return {
        "use": "ingest",
        "edges": {"path": "links.csv", "features": "how"},
        "nodes": ["first.parquet", "more.parquet", {"path": "targets.csv", "label": "serial"}],
        "encode": "auto",
        "unknown_ids": "drop",
    }


def typed_tables(folder, count):
    """Return the keys of `ingest` for two node types, whose edge types have features, weights or neither."""
    rng = np.random.default_rng(1)
    pd.DataFrame({"id": rng.permutation(count), "label": np.arange(count) % 2}).to_parquet(folder / "users.parquet")
    friends = {name: rng.integers(count, size=count) for name in ("src", "dst", "since")}
    pd.DataFrame(friends).to_parquet(folder / "friends.parquet")
    np.save(folder / "visits.npy", rng.integers(count, size=(2, 4 * count)) * [[1], [3]])
    ends = {"shop": 3 * rng.integers(count, size=count), "user": rng.integers(count, size=count)}
    pd.DataFrame(ends | {"stars": rng.random(count)}).to_parquet(folder / "ratings.parquet")
    between = {"src_type": "user", "dst_type": "shop"}
    return {
        "use": "ingest",
        "node_types": {"user": {"nodes": "users.parquet"}, "shop": {}},
        "edge_types": {
            "visits": between | {"edges": "visits.npy"},
            "knows": {
                "src_type": "user",
                "dst_type": "user",
                "edges": {"path": "friends.parquet", "features": "since"},
            },
            "rates": between | {"edges": {"path": "ratings.parquet", "weight": "stars"}},
        },
        "undirected": True,
    }


def prepared(frame, fitted):
    """Return by name the features of `frame` that scikit-learn has a transform for, fitted on the rows of `fitted`."""

    def scaled(take):
        return np.nan_to_num(StandardScaler().fit(take(fitted)).transform(take(frame)))

    features = {
        name: scaled(lambda rows, name=name: rows[[name]].astype(float))[:, 0] for name in ("age", "serial", "amount")
    }
    features["log(amount)"] = scaled(lambda rows: np.log1p(rows[["amount"]].astype(float)))[:, 0]
    features["seen"] = scaled(lambda rows: (rows[["seen"]] - pd.Timestamp(0)) / pd.Timedelta(1, "s"))[:, 0]
    features |= {f"vector[{at}]": each for at, each in enumerate(scaled(lambda rows: np.stack(rows["vector"])).T)}
    for name, spell in (("country", str), ("zip", int)):
        encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False).fit(fitted[[name]].dropna())
        values = (f"{name}={spell(value)}" for value in encoder.categories_[0])
        features |= dict(zip(values, encoder.transform(frame[[name]]).T, strict=True))
    tags = MultiLabelBinarizer().fit(fitted["tags"])
    known = [[tag for tag in row if tag in tags.classes_] for row in frame["tags"]]
    features |= {f"tags={tag}": each for tag, each in zip(tags.classes_, tags.transform(known).T, strict=True)}
    features["active"] = frame["active"].fillna(False)
    gappy = ("age", "country", "zip", "active", "seen")
    return features | {f"{name} (missing)": frame[name].isna() for name in gappy}


def by_name(graph):
    return dict(zip(graph.feature_names, graph.to_pyg().x.numpy().T, strict=True))


def assert_has(found, expected):
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], np.asarray(values, float), rtol=1e-5, atol=2e-4, err_msg=name)
