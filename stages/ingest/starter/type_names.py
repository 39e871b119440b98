"""What the names of files and columns say about kinds of node."""

import re
from pathlib import Path

from outcrop.stages.io.formats.column_names import AGENT, FILLERS, KINDS, PEOPLE, ROLES, words

# Words in a file's name that say what form it has, and not what it is about.
PLAIN = {
    *("node", "vertex", "vertice", "edge", "edgelist", "list", "link", "relationship", "rel", "graph", "network"),
    *("data", "table", "info", "meta", "metadata", "dim", "fact", "all", "raw", "export", "content", "index"),
    *("feature", "feat", "x", "emb", "embedding", "attribute", "label", "y", "target", "outcome", "split", "mask"),
}
CITING = re.compile(r"cit(e|ed|ing|er|ation)|ref|reference")
SOCIAL = re.compile(r"follow\w*|friend\w*|know|trust|buddy|colleague|sender|receiver|recipient|buyer|seller")


def singular(word: str) -> str:
    if word == "people":
        return "person"
    if word.endswith("ies") and not word.endswith(("movies", "cookies", "series", "species")):
        return word[:-3] + "y"
    if word.endswith(("sses", "xes", "ches", "shes")):
        return word[:-2]
    return word if word.endswith(("ss", "us", "is", "news", "series", "species")) else word.removesuffix("s")


def file_words(path: Path) -> list[str]:
    """`movie_features.csv.gz` has `movie`."""
    return [word for word in words(path.name.partition(".")[0]) if singular(word) not in PLAIN]


def file_noun(path: Path) -> str:
    return "_".join(map(singular, file_words(path)))


def id_space(column: str) -> str:
    """Return the `Person` of Neo4j's `personId:ID(Person)` and `:START_ID(Person)`."""
    found = re.fullmatch(r".*:(?:START_|END_)?ID\((.+)\)", column, re.IGNORECASE)
    return found[1] if found else ""


def column_noun(column: str) -> str:
    """`movieId` has `movie`, and so has `source_movie`. `src` and `follower_id` have none."""
    found = [word for word in words(id_space(column) or column.partition(":")[0]) if word not in FILLERS]
    return "_".join(singular(word) for word in found if len(word) > 1 and not ROLES.fullmatch(word))


def are_alike(one: str, other: str) -> bool:
    """Tell whether two nouns may name one kind of node, as `item` and `movie` may."""
    return any(one in kind and other in kind for kind in KINDS)


def suggested_noun(column: str, path: Path) -> str:
    """Return the kind of node that usually plays a part: papers cite, and people follow or direct."""
    for said in (words(column), list(map(singular, file_words(path)))):
        if any(map(CITING.fullmatch, said)):
            return "paper"
        if any(map(SOCIAL.fullmatch, said)):
            return "user"
    return "user" if AGENT.fullmatch(noun := column_noun(column)) and noun not in set().union(*KINDS) - PEOPLE else ""


def as_key(text: str) -> str:
    """Make a name that can be a type's, in a recipe and in a model's weights."""
    return re.sub(r"[\W_]+", "_", text, flags=re.ASCII).strip("_")
