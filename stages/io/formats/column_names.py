"""What the names in a header of edges say. Where they say nothing, the values decide: see `endpoints.py`."""

import re

SOURCE = r"src|source|from|head|subject|start (id|node|vertex)"
TARGET = r"dst|dest|destination|target|to|tail|object|end (id|node|vertex)"
FILLERS = {"id", "ids", "idx", "index", "node", "vertex", "key", "no", "nr", "num", "number", "name"}
# The last word of a column that describes an edge.
ATTRIBUTES = {
    *("time", "timestamp", "ts", "date", "datetime", "year", "month", "day", "hour", "at"),
    *("weight", "w", "rating", "score", "amount", "count", "value", "distance", "length", "duration", "age"),
    *("type", "kind", "relation", "relationship", "rel", "predicate", "interaction", "label", "split", "edge", "eid"),
}
# The part that a node plays in an edge. Such a name does not say what kind of node it is.
ROLES = re.compile(
    r"src|source|from|dst|dest\w*|target|to|head|tail|subject|object|start|end|origin|left|right|first|second|other"
    r"|in|out|parent|child|ancestor|descendant|friend|neighbou?r|peer|partner|contact|manager|boss|who|whom|ego|alter"
    r"|sender|receiver|recipient|follow\w*|cit(ed|ing|er|ation)|ref|reference|refer\w+|co\w*author|buyer|seller"
    r"|lender|borrower|winner|loser|voter|candidate|\w{3,}(ee|ed)|prev\w*|next|similar|predecessor|successor|bait|prey"
    r"|buddy|\w*mate|pal|colleague|spouse|relative|sibling|opponent|rival|link|connection|match|lead|host|guest"
)
AGENT = re.compile(r"\w{3,}(er|or|ant|ent|ist)s?")  # a mentor or a giver may be of the kind of any user
PEOPLE = {
    *("user", "uid", "customer", "client", "visitor", "member"),
    *("person", "people", "author", "actor", "student", "patient"),
}
# Kinds of node, a set for each.
KINDS = [
    PEOPLE,
    {"item", "iid", "movie", "film", "product", "book", "song", "track", "album", "game", "app", "video", "sku"},
    {"paper", "article", "document", "doc", "post", "page", "news"},
    *({kind} for kind in ("artist", "merchant", "business", "shop", "store", "course", "group", "tag", "genre")),
    *({kind} for kind in ("drug", "disease", "gene", "word", "venue", "order", "repo", "device", "card")),
    *({kind} for kind in ("playlist", "session", "basket", "category", "event", "restaurant", "department")),
]
# Other words that head a column far more often than they name a node.
HEADER_WORDS = {
    *("city", "country", "state", "region", "airport", "station", "company", "team", "school", "character", "protein"),
    *("von", "nach", "quelle", "ziel", "origen", "destino", "origem", "cible", "origine", "destinazione", "naar"),
}
LETTERS = ("ab", "uv", "ij", "xy", "st")
AXES = {"row", "rows", "col", "cols", "column", "columns"}  # of an adjacency matrix


def words(name: str) -> list[str]:
    """Split `FromNodeId`, `from_node_id` and `fromnodeid` alike."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name).lower()
    return re.findall(r"[^\W\d_]+", re.sub(r"(node|vertex)", r" \1 ", re.sub(r"(?<=[a-z]{3})id\b", " id", spaced)))


def _telling(name: str) -> list[str]:
    return [word for word in words(name) if word not in FILLERS]


def find_endpoints(names: list[str]) -> tuple[int, int] | None:
    """Return the columns that are named as source and target. Neo4j's `:START_ID(Person)` is one."""
    bare = [re.sub(r"\(.*\)$", "", name) for name in names]
    spellings = [{" ".join(words(name)), "".join(_telling(name))} for name in bare]
    src, dst = (
        [at for at, spelt in enumerate(spellings) if any(re.fullmatch(pattern, each) for each in spelt)]
        for pattern in (SOURCE, TARGET)
    )
    return (src[0], dst[0]) if src and dst else None


def find_type(names: list[str], node_type: str) -> int | None:
    """Return the one column that is named for a node type, as `userId` and `users` are for `user`."""

    def spelt(name: str) -> str:
        return "".join(_telling(name)).removesuffix("s") + "".join(re.findall(r"\d", name))

    found = [
        at for at, name in enumerate(names) if name and (name == node_type or spelt(name) == spelt(node_type) != "")
    ]
    keys = [at for at in found if is_key(names[at])]
    return found[0] if len(found) == 1 else keys[0] if len(keys) == 1 else None


def is_attribute(name: str) -> bool:
    return not ATTRIBUTES.isdisjoint(_telling(name)[-1:])


def _kinds(name: str) -> set[int]:
    spelt = {form for word in words(name) for form in (word, word.removesuffix("s"))}
    return {at for at, kind in enumerate(KINDS) if kind & spelt}


def _share_a_stem(one: str, other: str) -> bool:
    return not {word[:4] for word in _telling(one)}.isdisjoint(word[:4] for word in _telling(other))


def name_two_kinds(one: str, other: str) -> bool | None:
    """Tell whether two columns are named for two kinds of node, as `userId` and `movieId` are. None means perhaps."""
    if (kinds := _kinds(one)) and (others := _kinds(other)):
        return kinds.isdisjoint(others)
    spelt = _telling(one), _telling(other)
    if _share_a_stem(one, other) or any(ROLES.fullmatch(word) for each in spelt for word in each):
        return False
    if all(map(AXES.issuperset, spelt)) or not all(len("".join(each)) > 2 for each in spelt):
        return False
    # Beside a person, a plain noun is a thing: `user_id` and `recipe_id`.
    for person, thing in ((one, other), (other, one)):
        is_person = KINDS.index(PEOPLE) in _kinds(person)
        if is_person and is_key(thing) and not any(map(AGENT.fullmatch, _telling(thing))):
            return True
    return None


def is_key(name: str) -> bool:
    return words(name)[-1:] == ["id"]


def _ends_in_a_role(name: str) -> bool:
    return any(ROLES.fullmatch(word) and not word.endswith("ed") for word in _telling(name)[-1:])


def are_twins(*names: str) -> bool:
    """Tell names for nodes that differ only in a number or a letter, as `node1` and `node2`, or `u` and `v`, do."""
    stems = {tuple(word for word in words(name) if len(word) > 1) for name in names}
    if len(stems) > 1 or len(set(names)) < len(names):
        return False
    (stem,) = stems
    return bool(FILLERS.intersection(stem) or _kinds(names[0])) if stem else "".join(names).lower() in ("uv", "ij")


def name_one_kind(one: str, other: str) -> bool:
    """Tell whether two names are plainly those of the two ends of an edge, as `child` and `parent` are."""
    return are_twins(one, other) or (_ends_in_a_role(one) and _ends_in_a_role(other))


def names_a_node(name: str) -> bool:
    return not is_attribute(name) and (bool(_kinds(name)) or _ends_in_a_role(name))


def are_usual(one: str, other: str) -> bool:
    """Tell whether two cells read as the names of endpoints, rather than as the ids of two nodes."""
    spelt = [*words(one), *words(other)]
    known = any(word in FILLERS or (ROLES.fullmatch(word) and not word.endswith(("ee", "ed"))) for word in spelt)
    known |= any(word in HEADER_WORDS for word in spelt)
    return known or (one + other).lower() in LETTERS or bool(_kinds(one) or _kinds(other)) or _share_a_stem(one, other)
