"""What the names of columns say."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


# The words for a source, and those for its destination.
_PAIRS = [
    (_set("source src from origin orig"), _set("target tgt trg destination dest dst to")),
    (_set("sender"), _set("receiver recipient")),
    (_set("departure"), _set("arrival")),
    (_set("payer"), _set("payee")),
    (_set("caller"), _set("callee")),
    (_set("follower"), _set("followee followed following")),
    (_set("citing"), _set("cited")),
    (_set("subject subj"), _set("object obj")),
]
# These may also name other things, or say nothing of the direction. The earlier is the source.
_WEAK_PAIRS = [
    *[("start", "end"), ("head", "tail"), ("h", "t"), ("parent", "child"), ("left", "right")],
    *[("1", "2"), ("a", "b"), ("u", "v"), ("i", "j"), ("row", "col")],
]
_FILLERS = _set("node vertex id")
_PROPERTIES = _set(
    "type kind label port lat lon lng latitude longitude x y z score degree age weight count "
    "amount balance oldbalance newbalance currency bytes size"
)
_TIMES = _set(
    "time timestamp ts date datetime epoch unixtime unix year month day hour week created "
    "updated since when at"
)
_WEIGHTS = _set("weight weights w wt value amount cost count distance dist length score rating")
_RELATIONS = _set("relation rel r predicate")
_CODES = _set("relation rel predicate id type kind category port")
_INDEXES = _set("id index idx row rowid no number num key")
_THINGS = _set(
    "user username login friend person people name item product movie customer account author "
    "paper page link url member group team player airport city station gene protein drug disease "
    "entity relation predicate neighbor neighbour employee manager buyer seller winner loser "
    "voter candidate actor word tag edge class category who whom mentor mentee knows follows "
    "likes cites by carrier airline"
)
_HEADER_WORDS = _THINGS.union(
    *(_FILLERS, _PROPERTIES, _TIMES, _WEIGHTS, _INDEXES, *(a | b for a, b in _PAIRS), *_WEAK_PAIRS)
)

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+")
_TYPE = re.compile(
    r"(?<=.):(?:int|long|short|byte|float|double|bool(?:ean)?|char|string|(?:local)?date(?:time)?)"
    r"(?:\[\])?$",
    re.IGNORECASE,
)
_ID_SPACE = re.compile(r":(?:START_|END_)?ID\((.+)\)$|^([^\W\d]+)\d?\.id(?:\.1)?$")
_NEO4J_ID = re.compile(r":((?:START_|END_)?ID)(?:\(.*\))?$")
_PLACEHOLDER = re.compile(r"V\d+|_c\d+|column_?\d+|\d+")
_UNNAMED = re.compile(r"|Unnamed: \d+|__index_level_\d+__")
_NUMBERED = re.compile(r"(.*?[^\W\d_])[_. ]?(0|[1-9][0-9]{0,8})")


class Strength(IntEnum):
    """How surely a pair of names stands for the two ends of an edge. The lowest is surest."""

    PLAIN = 0  # source, target
    QUALIFIED = 1  # from_account, to_account
    UNLIKE = 2  # source_user, target_page
    WEAK = 3  # protein1, protein2


class NamedPair(NamedTuple):
    strength: Strength
    source: int
    target: int


def field_name(name: str) -> str:
    """Without the type that Neo4j and Neptune put after it."""
    return _TYPE.sub("", name)


@lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """`FromNodeId` is from, node, id; and so is `fromnodeid`."""
    if neo4j := _NEO4J_ID.search(name):
        name = neo4j[1].replace("START", "from").replace("END", "to")
    found: list[str] = []
    for word in map(str.lower, _WORD.findall(field_name(name))):
        parts = re.fullmatch(r"(.*?)(node)?(id)?", word)
        assert parts
        is_compound = parts[1] in _HEADER_WORDS or not parts[1]
        found += filter(None, parts.groups()) if is_compound else [word]
    return tuple(found)


def stem(name: str) -> tuple[str, ...]:
    return tuple(word for word in words(name) if word not in _FILLERS)


def named_pairs(names: Sequence[str]) -> list[NamedPair]:
    """Each pair of columns whose names would do for a source and its target, the surest first."""
    in_series = {at for group in series(names).values() if len(group) > 2 for at in group}
    stems = {
        at: found
        for at, name in enumerate(names)
        if at not in in_series
        and not _PLACEHOLDER.fullmatch(name)
        and not (_PROPERTIES | _TIMES).intersection(found := stem(name))
    }

    def having(wanted: frozenset[str]) -> list[tuple[int, tuple[str, ...]]]:
        found = ((at, each) for at, each in stems.items() if wanted.intersection(each))
        return [(at, tuple(word for word in each if word not in wanted)) for at, each in found][:16]

    pairs = []
    for sources, targets in _PAIRS:
        for source, rest in having(sources):
            for target, other in having(targets):
                alike = Strength.QUALIFIED if rest else Strength.PLAIN
                # Of src, dst, src_id and dst_id, src does not go with dst_id.
                mixed = ("id" in words(names[source])) != ("id" in words(names[target]))
                strength = Strength.UNLIKE if rest != other else max(alike, Strength(mixed))
                pairs.append(NamedPair(Strength(strength + (mixed and bool(rest))), source, target))
    is_triple = any(_RELATIONS.intersection(each) for each in stems.values())
    for first, second in _WEAK_PAIRS:
        for a, rest in having(frozenset([first])):
            for b in (at for at, other in having(frozenset([second])) if other == rest):
                of_nodes = not rest and all(
                    _FILLERS.intersection(words(names[at])) for at in (a, b)
                )
                if (of_nodes and first in ("1", "start")) or (is_triple and first in ("head", "h")):
                    pairs.append(NamedPair(Strength.PLAIN, a, b))
                else:
                    pairs.append(NamedPair(Strength.WEAK, *sorted([a, b])))
    pairs += (NamedPair(Strength.QUALIFIED, *each) for each in _repeated(names, stems))
    return sorted(pair for pair in set(pairs) if pair.source != pair.target)


def _repeated(names: Sequence[str], among: dict[int, tuple[str, ...]]) -> Iterator[list[int]]:
    """Two columns of one name, as LDBC has them, or as pandas tells them apart."""
    places = defaultdict(list)
    for at in among:
        places[re.sub(r"(?<=\D)[._]1$", "", names[at])].append(at)
    return (each for name, each in places.items() if name and len(each) == 2)


def is_surely_a_header(names: Sequence[str], id_columns: int) -> bool:
    if id_columns == 2:
        return any(pair.strength is Strength.PLAIN for pair in named_pairs(names))
    return any(map(is_node_id, names))


def is_like_a_header(names: Sequence[str]) -> bool:
    """Whether it is made of the words that columns are named with."""

    def is_known(name: str) -> bool:
        found = words(name)
        if _PLACEHOLDER.fullmatch(name):
            return not name.isdigit()
        longer = [word for word in found if len(word) > 1 and not word.isdigit()]
        return found[-1:] == ("id",) or bool(longer and _HEADER_WORDS.issuperset(longer))

    named = [name for name in names if name]
    return bool(named) and all(map(is_known, named))


def series(names: Sequence[str]) -> dict[str, list[int]]:
    """The columns `f0, f1, ...` or `f_1, f_2, ...` under `f`, in the order of their numbers."""
    members: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for at, name in enumerate(names):
        if match := _NUMBERED.fullmatch(field_name(name)):
            members[match[1]].append((int(match[2]), at))
    found = {}
    for name, group in members.items():
        numbers, places = zip(*sorted(group), strict=True)
        is_run = numbers in (tuple(range(len(group))), tuple(range(1, len(group) + 1)))
        if is_run and len(group) > 1 and name not in names:
            found[name] = list(places)
    return found


def find(names: Sequence[str], wanted: str) -> int | None:
    """The column of that name, or else of that name without its type and in any case."""
    if wanted in names:
        return names.index(wanted)
    folded = [field_name(name).casefold() for name in names]
    return folded.index(wanted.casefold()) if wanted.casefold() in folded else None


def kind_of_node(name: str) -> str | None:
    """`Person`, from Neo4j's `:START_ID(Person)` or LDBC's `Person.id`."""
    match = _ID_SPACE.search(name)
    return match and (match[1] or match[2])


def is_placeholder(name: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(name))


def is_unnamed(name: str) -> bool:
    return bool(_UNNAMED.fullmatch(name))


def is_node_id(name: str) -> bool:
    return bool(words(name)) and not stem(name)


def is_id(name: str) -> bool:
    return words(name)[-1:] == ("id",)


def is_code(name: str) -> bool:
    """Whether its numbers would stand for things, and measure nothing."""
    return bool(_CODES.intersection(words(name)[-1:]))


def is_index(name: str) -> bool:
    return bool(_INDEXES.intersection(words(name)[-1:]))


def is_time(name: str) -> bool:
    """Whether it names a moment. A `travel_time` is a length of time, and a fine weight."""
    found = words(name)
    return bool(_TIMES.intersection(found)) and (
        len(found) == 1 or found[-1] not in ("time", "day")
    )


def is_weight(name: str) -> bool:
    return bool(_WEIGHTS.intersection(words(name)))
