"""The endpoints are the two columns that draw on one set of values, and the first row is an edge only if it is one."""

import networkx as nx
import numpy as np
import pytest
from graphs import TINY
from ingesting import edges_of, ingest, write_files

from outcrop.pipeline import InputError
from outcrop.stages.ingest.edges.edge_keys import EdgeFile
from outcrop.stages.ingest.edges.edge_table import EdgeTable
from outcrop.stages.ingest.edges.endpoints import choose_endpoints

RING = [(node, (node + 1) % 12) for node in range(12)]


def table(form, header="", rows=300, nodes=60, seed=0, ordered=False):
    """`form` spells a row from its endpoints u and v, its number i, a kind k, a time t, a day d and a fraction f."""
    rng = np.random.default_rng(seed)
    pairs = rng.integers(nodes, size=(rows, 2)).tolist()
    lines = [
        form.format(
            u=u,
            v=v,
            i=i,
            k=rng.integers(1, 6),
            t=rng.integers(15e8, 16e8),
            d=rng.integers(18000, 19000),
            f=rng.random(),
        )
        for i, (u, v) in enumerate(sorted(pairs) if ordered else pairs)
    ]
    return "\n".join(filter(None, [header, *lines])) + "\n"


def endpoints(folder, content, name="edges.csv", **keys):
    write_files(folder, {name: content})
    return choose_endpoints(EdgeTable.open(EdgeFile(path=folder / name, **keys)), 1 << 20)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("form", "header", "expected"),
    [
        ("{u},{v},{k}", "", (0, 1)),
        ("{u},{v},{i}", "", (0, 1)),
        ("{u},{v},{t},{t}", "", (0, 1)),
        ("{u},{v},{d},{d}", "a,b,start,end", (0, 1)),
        ("u{u},m{v},{k},{t}", "", (0, 1)),
        ("u{u},m{v},{d},{d}", "user,item,first_day,last_day", (0, 1)),
        ("{u},100{v},{k}", "", (0, 1)),
        ("n{u},{d},{f}", "movie,year,score", (0, 1)),
        ("{u},{v},n{k}", "id,parent_id,note", (0, 1)),
        ("{t},{u},{v}", "", (1, 2)),
        ("{f},{u},{v}", "", (1, 2)),
        ("{f:.18e} {u:.18e} {v:.18e}", "", (1, 2)),
        ("{k},{u},{v}", "step,node1,node2", (1, 2)),
        ("{k},9{u}000007,9{v}000007", "", (1, 2)),
        ("e{i},n{u},n{v}", "", (1, 2)),
        ("2026-01-0{k},n{u},n{v},{f}", "", (1, 2)),
        ("{i},{t},{u},{v}.0", "edge_id,when,p,q", (2, 3)),
        ("0,{u},{v}", "node1,node2,cost", (0, 1)),
        ("{i},{k},{i}", "child,parent,size", (0, 1)),
        ("{u},{k},{v},{v}", "customer,store,clicks,views", (0, 1)),
        ("u{u},m{v},{v},{v}", "", (0, 1)),
        ("b{u},s{v},in{k},in{k}", "buyer,seller,buyer_state,seller_state", (0, 1)),
        ("{i},{k},{d},{u}", "employee,manager,salary,tenure", (0, 1)),
        ("n{u},r{k},n{v}", "", (0, 2)),
        ("p{u},ACTED_IN,m{v}", ":START_ID,:TYPE,:END_ID", (0, 2)),
        ("{i},{u},{v}", ",u,v", (1, 2)),
        ("{u},{v},{f}", ",friend,weight", (0, 1)),
        ("{v},{u}", "dst,src", (1, 0)),
        ("{i},{t},{v},{u}", "tx,block,to,from", (3, 2)),
    ],
)
def test_the_values_find_them(tmp_path, form, header, expected, seed):
    assert endpoints(tmp_path, table(form, header, seed=seed)) == expected


@pytest.mark.parametrize(
    ("form", "header"),
    [
        ("{i},{u},{v}", ""),
        ("{k},{u},{v}", ""),
        ("{u},{k},{v}", ""),
        ("{k},{d},{u},{v}", ""),
        ("p{i},c{v},200{k},201{k}", "person,company,from,to"),
        ("p{i},2020-01-0{k},2021-01-0{k}", "person,from,to"),
        ("d{u},p{v},db{k},site{k}", "drug,protein,source,target"),
        ("{f},{u}.5,{v}.5", ""),
        ("{i},u{u},m{v}", ""),
        ("{t},u{u},m{v}", ""),
        ("p{u},r{k},m{v}", ""),
        ("{u},{v},{d},{d}", "p,q,from,to"),
        ("{d},u{u},m{v}", "day,user,item"),
    ],
)
def test_what_they_cannot_tell_is_refused(tmp_path, form, header):
    with pytest.raises(InputError, match=r"Name them in `edges\.src` and `edges\.dst`"):
        endpoints(tmp_path, table(form, header))
    assert endpoints(tmp_path, table(form, header), src=2, dst=1) == (2, 1)


@pytest.mark.parametrize(("form", "expected"), [("{u} {v} {k} {t}", (0, 1)), ("{t} {u} {v}", (1, 2))])
def test_the_first_rows_of_a_sorted_file_do_not_mislead(tmp_path, form, expected):
    assert endpoints(tmp_path, table(form, rows=30_000, nodes=8000, ordered=True)) == expected


@pytest.mark.parametrize("nodes", [30, 100, 2000])
@pytest.mark.parametrize("links", [1, 3])
@pytest.mark.parametrize("way", [1, -1])
def test_whole_weights_as_large_as_the_ids_stay_weights(tmp_path, nodes, links, way):
    rng = np.random.default_rng(nodes)
    edges = nx.barabasi_albert_graph(nodes, links, seed=nodes).edges
    content = lines(((*edge[::way], rng.integers(1, nodes + 1)) for edge in edges), "{} {} {}\n")
    assert endpoints(tmp_path, content) == (0, 1)


def test_one_named_endpoint_leads_to_the_other(tmp_path):
    assert endpoints(tmp_path, table("{t},{u},{v}", "a,b,c"), dst="c") == (1, 2)
    assert endpoints(tmp_path, table("{t},{u},{v}", "a,b,c"), src="c") == (2, 1)


def test_parquet_gives_the_graph_of_its_endpoints(tmp_path):
    src, dst = zip(*RING, strict=True)
    columns = {"kind": ["knows"] * 12, "p": src, "text": [[0.5]] * 12, "q": dst}
    assert edges_of(ingest(tmp_path, {"edges.parquet": columns}, TINY)[0]) == RING


@pytest.mark.parametrize(
    "content",
    [
        "0,1,0\n1,0,1\n0,1,0\n",
        ",a,b\na,0,1\nb,1,0\n",
        "a,b,c,d\n0,.5,2,3\n1,0,4,4\n2,7,0,1\n3,3,3,0\n",
        "\n".join(" ".join(map(str, row)) for row in np.roll(np.eye(40), 1, 1)),
        "\n".join(",".join(map(str, row)) for row in np.random.default_rng(0).integers(2, size=(30, 5))),
        "".join(f"{node} {(node + 1) % 12} {(node + 5) % 12}\n" for node in range(12)),
        ",film0,film1,film2\n" + "".join(f"user{user},{user % 5},3,{user % 4}\n" for user in range(9)),
        "\n".join(",".join(map(str, row)) for row in [range(12), *np.random.default_rng(0).integers(9, size=(12, 12))]),
    ],
    ids=["symmetric", "labelled", "weighted", "wide", "rectangular", "neighbours", "ratings", "counts"],
)
def test_an_adjacency_table_is_no_list_of_edges(tmp_path, content):
    with pytest.raises(InputError, match=r"`edges\.src`"):
        endpoints(tmp_path, content)


@pytest.mark.parametrize("keys", [{}, {"src": 0, "dst": 1}])
@pytest.mark.parametrize(
    "header", ["userId,movieId", "customer,product", "cook_id,recipe_id", "user_id,anime_id", "visitorid,itemid"]
)
def test_two_numberings_are_not_merged(tmp_path, header, keys):
    content = header + "\n" + "".join(f"{user},{item}\n" for user in range(1, 4) for item in range(1, 9))
    with pytest.raises(InputError, match=r"3 id\(s\) are in both.*`edges\.same_nodes: true`"):
        ingest(tmp_path, {"edges.csv": content}, edges={"path": "edges.csv", **keys})


@pytest.mark.parametrize(
    ("form", "header"),
    [
        ("{u},{k}", "user_id,friend_id"),
        ("{u},{k}", "child,parent"),
        ("{u},{k}", "user1,user2"),
        ("{u},{k}", "row,col"),
        ("{u},{k}", "row_idx,col_idx"),
        ("{u},{v}", "giver_id,taker_id"),
        ("{u},{v}", "user_id,mentor_id"),
        ("{u},{v}", "home_id,away_id"),
        ("{u},{k}", "PULocationID,DOLocationID"),
        ("{u},100{v}", "userId,movieId"),
    ],
)
def test_one_set_of_nodes_is_read(tmp_path, form, header):
    content = table(form, header)
    assert edges_of(ingest(tmp_path, {"edges.csv": content})[0]) == sorted(
        {tuple(map(int, line.split(","))) for line in content.split()[1:]}
    )


def lines(edges, form="{},{}\n"):
    return "".join(form.format(*edge) for edge in edges)


BOTH_WAYS = sorted(edge for pair in RING[1:] for edge in (pair, pair[::-1]))


@pytest.mark.parametrize(
    ("content", "key"),
    [
        ("0,1\n" + lines(RING[4:-1]), "header"),
        ("0,1\n" + lines(BOTH_WAYS), "header"),
        ("0,1\n" + lines((node // 2, 500 + node) for node in range(300)), "header"),
        ("0\t1\n" + lines(((node // 2, 500 + node) for node in range(300)), "{}\t{}\n"), "header"),
        ("0,1\n" + lines((src + 1, dst + 1) for src, dst in RING), "header"),
        ("0,1,2\n" + lines(RING[1:], "{},{},3\n"), "header"),
        ("ann,bob\ncid,dee\ndee,eve\n", "header"),
        ("12 12\n" + lines(RING, "{} {}\n"), "skip"),
    ],
    ids=["apart", "unmirrored", "sorted", "tabs", "from 1", "three", "names", "counts"],
)
def test_a_first_row_that_may_be_no_edge_is_refused(tmp_path, content, key):
    with pytest.raises(InputError, match=f"`edges.{key}`"):
        ingest(tmp_path, {"edges.csv": content})
    _, report = ingest(tmp_path, {}, edges={"path": "edges.csv", key: {"header": True, "skip": 1}[key]})
    assert report["metrics"]["edges"] == content.count("\n") - 1


@pytest.mark.parametrize("edges", [RING, [(0, 1), (0, 7), (5, 6)], [(0, 1), (7, 8), (1, 0)], [(0, 1), (5, 6), (0, 1)]])
def test_a_list_may_start_with_the_edge_0_1(tmp_path, edges):
    assert edges_of(ingest(tmp_path, {"edges.csv": lines(edges)})[0]) == sorted(set(edges))


@pytest.mark.parametrize("header", ["City,Country", "Von,Nach"])
def test_a_common_header_above_names_is_a_header(tmp_path, header):
    assert edges_of(ingest(tmp_path, {"edges.csv": f"{header}\nOslo,Norway\n"})[0]) == [("Oslo", "Norway")]


def test_pandas_header_above_weights_is_a_header(tmp_path):
    assert edges_of(ingest(tmp_path, {"edges.csv": "0,1,2\n" + lines(RING[1:], "{},{},1.0\n")})[0]) == RING[1:]


def test_parts_that_each_start_with_0_1(tmp_path):
    files = {"edges/a.csv": "0,1\n1,2\n", "edges/b.csv": "0,1\n1,0\n0,1\n"}
    with pytest.raises(InputError, match="an earlier file starts with this row too"):
        ingest(tmp_path, files)
    assert edges_of(ingest(tmp_path, files, edges={"path": "edges", "header": True})[0]) == [(0, 1), (1, 0), (1, 2)]


def test_a_row_like_the_header_is_an_edge_if_its_ids_are_nodes(tmp_path):
    graph, _ = ingest(tmp_path, {"edges.csv": "a,b\na,b\nb,c\n"}, edges={"path": "edges.csv", "header": True})
    assert edges_of(graph) == [("a", "b"), ("b", "c")]
