"""Tables of pairs, as users write them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from graphs import run_stages

from outcrop.pipeline.base.progress import Progress
from outcrop.pipeline.stage import InputError, Resources, Result
from outcrop.pipeline.tasks.journal import Journal
from outcrop.pipeline.tasks.stage_tasks import Tasks
from outcrop.pipeline.tasks.workers import Workers
from outcrop.stages.io.formats.pair_keys import PairFile
from outcrop.stages.io.ids.pair_tables import read_pairs

GRAPHS = {
    "words": (
        "lhs,kind,rhs\nant,eats,bee\nbee,fears,cat\ncat,eats,ant\n",
        {"src": "lhs", "dst": "rhs", "relation": "kind"},
    ),
    "numbers": ("10 1 20\n20 2 30\n30 1 10\n", {"src": 0, "dst": 2, "relation": 1}),
    "plain": ("src,dst\n10,20\n20,30\n", {}),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """Each graph has three nodes of a type, which are listed in order."""
    folder, stages = tmp_path_factory.mktemp("pairs"), {}
    for name, (text, keys) in GRAPHS.items():
        (folder / name).write_text(text)
        stages[name] = {"use": "ingest", "edges": {"path": name, **keys}}
    (folder / "rated").write_text("userId,movieId\n1,7\n2,8\n3,9\n")
    rates = {"src_type": "user", "dst_type": "movie", "edges": "rated"}
    stages["typed"] = {"use": "ingest", "node_types": {"user": {}, "movie": {}}, "edge_types": {"rates": rates}}
    reports = run_stages(folder, stages)

    with Workers(Resources(), 1, 0) as workers:

        def read(graph, table, relations=0, **keys):
            scratch = tmp_path_factory.mktemp("scratch")
            if isinstance(table, str):
                (path := scratch / "pairs.csv").write_text(table)
            elif isinstance(table, pd.DataFrame):
                table.to_parquet(path := scratch / "pairs.parquet")
            else:
                np.save(path := scratch / "pairs.npy", table)
            tasks = Tasks(workers, scratch, Progress("test", bars=False), Journal(scratch, scratch))
            file = PairFile.model_validate({"path": path, **keys}, context={"folder": scratch})
            ends = 0, int(graph == "typed")
            return (
                read_pairs(tasks, Result(Path(reports[graph]["path"])), file, "pairs", ends, relations).read().tolist()
            )

        yield read


@pytest.mark.parametrize(
    ("graph", "table", "keys"),
    [
        ("plain", "src,dst\n30,10\n10,20\n30,10\n", {}),
        ("plain", "30 10\n10 20\n30 10\n", {}),
        ("plain", "30\t10\t4.5\n10\t20\t1\n30\t10\t2\n", {}),
        ("plain", "label,Target,Source\n1,10,30\n0,20,10\n1,10,30\n", {}),
        ("plain", "id,node1,node2,rating\n10,30,10,1\n20,10,20,1\n30,30,10,1\n", {}),
        ("plain", ",a,b\n0,30.0,10.0\n1,10.0,20.0\n2,30.0,10.0\n", {}),
        ("plain", "x,y,z\n10,10,30\n10,20,10\n10,10,30\n", {"src": "z", "dst": 1}),
        ("plain", np.array([[30, 10, 30], [10, 20, 10]]), {}),
        ("plain", np.array([[30, 10], [10, 20], [30, 10]]), {}),
        ("plain", pd.DataFrame({"u": ["30", "10", "30"], "v": [10, 20, 10]}, index=[4, 9, 2]), {}),
        ("words", "cat,ant\nant,bee\ncat,ant\n", {}),
        ("words", "rhs,lhs\nant,cat\nbee,ant\nant,cat\n", {}),
        ("typed", "movie_id,rating,user_id\n7,5,3\n8,1,1\n7,5,3\n", {}),
        ("typed", "src,dst\n3,7\n1,8\n3,7\n", {}),
    ],
)
def test_the_ends_are_found_and_the_rows_keep_their_order(read, graph, table, keys):
    assert read(graph, table, **keys) == [[2, 0, 0], [0, 1, 0], [2, 0, 0]]


@pytest.mark.parametrize(
    ("graph", "table"),
    [
        ("words", "cat\tfears\tant\nant\teats\tbee\n"),
        ("words", "cat,ant,fears\nant,bee,eats\n"),
        ("words", "head,relation,tail\ncat,fears,ant\nant,eats,bee\n"),
        ("words", "kind,rhs,lhs\nfears,ant,cat\neats,bee,ant\n"),
        ("numbers", "30 2.0 10\n10 1.0 20\n"),
        ("numbers", np.array([[30, 2, 10], [10, 1, 20]])),
    ],
)
def test_relations_are_found_by_name_or_by_value(read, graph, table):
    assert read(graph, table, 2) == [[2, 0, 1], [0, 1, 0]]


def test_a_header_alone_is_no_pairs(read):
    assert read("plain", "src,dst\n") == []


@pytest.mark.parametrize(
    ("graph", "table", "relations", "message"),
    [
        ("plain", "src,dst\n10,20\n10,40\n", 0, r"pairs.csv, line 3: unknown node '?40"),
        ("typed", "src,dst\n1,7\n7,1\n", 0, r"line 3: unknown node '?7'?; the nodes are those of the type 'user'"),
        ("words", "src,dst,relation\nant,bee,eats\nant,bee,eat\n", 2, r"line 3.*'eat'. Did you mean 'eats'"),
        ("words", "src,dst\nant,bee\n", 2, "Give it a column `relation`"),
        ("plain", "x,y,z\n10,10,30\n", 0, "`pairs.src` and `pairs.dst`"),
        ("plain", "10\n20\n", 0, "cannot tell the two nodes"),
        ("numbers", "10 1 20\n", 0, "cannot tell the two nodes"),
        ("plain", np.zeros((4, 5), int), 0, r"is \(2, N\) or \(N, 2\)"),
    ],
)
def test_a_bad_table_is_refused_with_its_place(read, graph, table, relations, message):
    with pytest.raises(InputError, match=message):
        read(graph, table, relations)
