"""What node and edge types may be called. A node type names folders, and PyG joins names into the keys of weights."""

import re
from collections.abc import Iterable, Sequence

Triple = tuple[str, str, str]

MOST_BYTES = 128


def _as_key(*names: str) -> str:
    """Spell names as `to_hetero` does."""
    return re.sub(r"[ :-]", "_", "__".join(names))


def check_node_types(names: Iterable[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if not re.fullmatch(r"\w([\w :-]*\w)?", name) or "__" in name or len(name.encode()) > MOST_BYTES:
            raise ValueError(
                f"{name!r} cannot name a node type. Use up to {MOST_BYTES} letters and digits, with single "
                "underscores, hyphens or spaces between them"
            )
        if (other := seen.setdefault(_as_key(name).casefold(), name)) != name:
            raise ValueError(f"the node types {other!r} and {name!r} differ only in case or punctuation. Rename one")


def reverse_of(triple: Triple) -> Triple:
    """Name the edge type that has an edge type's reverses, as PyG's `ToUndirected` does."""
    source, name, target = triple
    return triple if source == target else (target, f"rev_{name}", source)


def check_edge_types(listed: Sequence[tuple[Triple, bool]]) -> None:
    """Take each edge type with whether it is undirected."""
    seen: dict[str, Triple] = {}
    for triple, _ in listed:
        if not (triple[1] and triple[1].isprintable()):
            raise ValueError(f"{triple[1]!r} cannot name an edge type. Give it a name of printable characters")
        if (key := _as_key(*triple)) in seen:
            raise ValueError(f"the edge types {seen[key]} and {triple} would both be {key!r} to PyG. Rename one")
        seen[key] = triple
    for triple, undirected in listed:
        if undirected and (reverse := reverse_of(triple)) != triple:
            if (key := _as_key(*reverse)) in seen:
                raise ValueError(
                    f"`undirected` would add {reverse}, and {seen[key]} is there already. Remove that edge type, or "
                    "set `undirected: false` on both"
                )
            seen[key] = reverse
