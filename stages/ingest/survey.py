"""A graph's size from its files' headers and lengths, for planning."""

from outcrop.pipeline.errors import InputError
from outcrop.pipeline.sizes import KIB
from outcrop.stages.graph.facts import GraphFacts
from outcrop.stages.ingest import File, Ingest, SplitFractions
from outcrop.stages.ingest.npy import NpyFile
from outcrop.stages.ingest.npz import SparseFile

USUAL_CLASSES = 16
USUAL_DEGREE = 10
BYTES_PER_COMPRESSED_ROW = 4


def open_array(file: File) -> NpyFile | SparseFile:
    if file.kind not in ("npy", "npz"):
        raise InputError(f"{file.path} is not an array. Features and labels are read from .npy and SciPy .npz files.")
    return NpyFile.open(file.path) if file.kind == "npy" else SparseFile.open(file.path)


def count_rows(file: File) -> int:
    """Return an array's rows, or a guess at a table's."""
    size = file.path.stat().st_size
    if file.kind in ("npy", "npz"):
        array = open_array(file)
        return array.count if isinstance(array, SparseFile) else max(array.shape)
    if file.kind == "parquet" or file.path.suffix in (".gz", ".zst"):
        return size // BYTES_PER_COMPRESSED_ROW
    with file.path.open("rb") as text:
        text.seek(size // 2)
        sample = text.read(64 * KIB)
    return size * len(sample.splitlines()) // max(1, len(sample))


def survey(stage: Ingest) -> GraphFacts:
    rows = count_rows(stage.edges)
    arrays = [open_array(file) for file in (stage.features, stage.labels) if file]
    if arrays:
        nodes = min(array.shape[0] for array in arrays)
    else:
        nodes = count_rows(stage.nodes) if stage.nodes else max(1, rows // USUAL_DEGREE)
    shares = stage.split if isinstance(stage.split, SplitFractions) else SplitFractions(train=0.6, val=0.2, test=0.2)
    return GraphFacts(
        nodes=nodes,
        edges=rows * (1 + stage.undirected),
        weighted=stage.edges.weight is not None or stage.edges.kind == "npz",
        symmetric=stage.undirected,
        features=(*arrays[0].shape, 1)[1] if stage.features else 0,
        feature_bytes=2 if stage.features and arrays[0].dtype.name == "float16" else 4,
        classes=USUAL_CLASSES,
        labels="classes",
        train=round(nodes * shares.train),
        val=round(nodes * shares.val),
        test=round(nodes * shares.test),
        guessed=not arrays,
    )
