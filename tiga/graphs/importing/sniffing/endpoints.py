"""Which columns hold the ids: by their names, and else by their values."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import combinations, pairwise
from typing import NamedTuple

from tiga.graphs.importing.sniffing import names
from tiga.graphs.importing.sniffing.evidence import FEWEST_TELLING_ROWS, Column, Kind, Sample
from tiga.graphs.importing.sniffing.names import Strength
from tiga.graphs.importing.text.dialect import BLANKS

Pair = tuple[Column, Column]

_MOST_COMPARED = 16  # columns
_SLIGHT_OVERLAP, _CLEAR_OVERLAP = 0.02, 0.2
_MANY_STEPS = 20
_FEW_WEIGHTS = 10
_MUCH_SMALLER = 10


class Choice(NamedTuple):
    columns: Sequence[Column]
    reason: str


def choose_endpoints(sample: Sample) -> Choice:
    """The source and the target. Raises a ValueError where more than one reading is left."""
    columns = [each for each in sample.in_order if not each.is_index]
    by_name = _named(sample)
    if by_name and by_name[0] is Strength.PLAIN:
        return _only(sample, by_name[1], "by their names")
    if len(columns) < 2:
        besides = " besides its index" * (len(columns) < len(sample.columns))
        count = "one column" if columns else "no column"
        raise ValueError(f"{sample.name} has {count}{besides}, and an edge needs two ids")
    _refuse_a_matrix(sample, columns)
    able = [each for each in columns if _could_hold_ids(each, columns)][:_MOST_COMPARED]
    _refuse_an_index_of_ids(sample, able)
    able = able if len(able) >= 2 else columns[:2]
    if by_name:
        strength, pairs = by_name
        first = able[0], able[1]
        # Next to user and friend, city1 and city2 are attributes.
        outdone = all(_outdoes(first, pair) for pair in pairs)
        if not outdone:
            return _only(sample, pairs, "by their names")
        if strength is not Strength.WEAK and first[0].overlap(first[1]):
            raise _ambiguous(sample, [first, *pairs])
        if strength is not Strength.WEAK:
            return _only(sample, pairs, "by their names")
    return _by_values(sample, able)


def _named(sample: Sample) -> tuple[Strength, list[Pair]] | None:
    """The pairs with the surest names."""
    found: dict[Strength, list[Pair]] = {}
    for strength, *places in names.named_pairs(sample.names):
        source, target = (sample.columns[at] for at in places)
        unfit = {Kind.OTHER} if strength is Strength.PLAIN else {Kind.OTHER, Kind.REAL, Kind.TIME}
        is_period = strength is not Strength.PLAIN and source.looks_like_times
        if unfit.isdisjoint([source.kind, target.kind]) and not is_period:
            found.setdefault(strength, []).append((source, target))
    for strength, pairs in found.items():
        # Beside source and target, from and to may be the ends of a period.
        likely = [
            pair
            for pair in pairs
            if not any(each.looks_like_times or each.kind is Kind.REAL for each in pair)
        ]
        return strength, likely or pairs
    return None


def _only(sample: Sample, pairs: list[Pair], reason: str) -> Choice:
    if len(pairs) > 1:
        raise _ambiguous(sample, pairs)
    return Choice(pairs[0], reason)


def _outdoes(first: Pair, named: Pair) -> bool:
    """Whether the first two columns are as good a pair as two later ones with paired names."""
    a, b = first
    if max(a.position, b.position) >= min(each.position for each in named) or a.kind != b.kind:
        return False
    if a.counts_up or _variety(first) < _variety(named):
        return False
    return bool(a.overlap(b)) or _variety(first) > 2 * _variety(named)


def _variety(pair: Pair) -> int:
    return len(pair[0].distinct | pair[1].distinct)


def _could_hold_ids(column: Column, columns: Sequence[Column]) -> bool:
    if column.kind is Kind.REAL:  # version numbers, perhaps, if the first two columns have them
        return all(each.kind is Kind.REAL for each in columns[:2]) and column.position < 2
    if names.is_id(column.title):
        return column.kind in (Kind.WHOLE, Kind.TEXT)
    if column.kind not in (Kind.WHOLE, Kind.TEXT) or names.is_time(column.title):
        return False
    if column is columns[0] and column.looks_like_times:
        # Large ids may look like times, but then those of the other end are large too.
        return _MUCH_SMALLER * max(columns[1].integers, default=0) > min(column.integers)
    return not (names.is_weight(column.title) and column.is_numeric)


def _by_values(sample: Sample, able: list[Column]) -> Choice:
    first = able[0], able[1]
    reason = "the first two columns"
    if (first[0].position, first[1].position) != (0, 1):
        reason += " that can hold ids"
    if len(able) == 2:
        return Choice(first, reason)
    if able[0].counts_up and _numbers_the_rows(sample, *able[:3]):
        rest = _by_values(sample, able[1:])
        return Choice(rest.columns, f"{able[0]} only counts up, so it is no endpoint")
    rivals = [
        pair
        for pair in combinations(able, 2)
        if pair != first and _is_a_rival(pair, first, sample.size)
    ]
    # Words that two columns share are ids. Small numbers may be shared by chance.
    if len(rivals) == 1 and rivals[0][0].kind is Kind.TEXT:
        source, target = rivals[0]
        if source.overlap(target) >= _SLIGHT_OVERLAP:
            return Choice(rivals[0], "the two columns that share their values")
    if rivals:
        raise _ambiguous(sample, [*rivals, first])
    return Choice(first, reason)


def _is_a_rival(pair: Pair, first: Pair, rows: int) -> bool:
    """Whether `pair` may be the endpoints as well as the first two columns may."""
    a, b = pair
    if a.kind != b.kind or 2 * _variety(pair) < min(len(each.distinct) for each in first):
        return False
    is_chance = rows < FEWEST_TELLING_ROWS or len(a.distinct & b.distinct) < 2
    if a.kind is not Kind.TEXT and is_chance:
        return False
    if a is first[0]:
        return _may_be_triples(a, first[1], b, rows)
    if first[0].overlap(first[1]) or not a.overlap(b):
        return False
    if first[0].kind == first[1].kind and a is not first[1]:  # two more attributes of one sort
        return 2 * _variety(pair) > _variety(first)
    is_clear = a.overlap(b) >= _CLEAR_OVERLAP and 2 * len(b.distinct) >= len(a.distinct)
    return a.kind is Kind.TEXT or is_clear


def _may_be_triples(heads: Column, relations: Column, tails: Column, rows: int) -> bool:
    shared, kinds = heads.overlap(tails), len(relations.distinct)
    if heads.kind is Kind.TEXT:
        are_few = 2 * kinds <= len(tails.distinct) and kinds < len(heads.distinct)
        is_likely = bool(shared) or (are_few and rows >= FEWEST_TELLING_ROWS)
        return is_likely and not heads.overlap(relations)
    is_clear = shared >= _CLEAR_OVERLAP or (8 * kinds <= len(tails.distinct) and not tails.title)
    is_closer = shared > 3 * heads.overlap(relations)
    return is_clear and is_closer and kinds < len(tails.distinct) and not heads.counts_up


def _numbers_the_rows(sample: Sample, counter: Column, second: Column, third: Column) -> bool:
    """Whether a first column that only counts up is an index, and not a list of sources."""
    if second.kind != third.kind or (names.is_id(second.title) and not names.is_id(third.title)):
        return False
    with_second, others = counter.overlap(second), second.overlap(third)
    if second.kind is Kind.TEXT:
        return bool(others) or 2 * len(third.distinct) > len(second.distinct)
    if names.is_index(counter.title) and (others or not with_second or names.is_id(third.title)):
        return True
    steps_by_one = counter.integers[-1] - counter.integers[0] == sample.size - 1
    is_by_chance = sample.size < (FEWEST_TELLING_ROWS if steps_by_one else _MANY_STEPS)
    if is_by_chance or third.looks_like_times > second.looks_like_times:
        return False
    if len(second.distinct & third.distinct) > 1 and not with_second:
        return True
    if _are_sorted_pairs(second, third):
        return True
    # Tools that write an index separate it with commas or tabs.
    has_blanks = sample.dialect is not None and sample.dialect.delimiter == BLANKS
    is_apart = with_second and not others and sample.is_whole
    if has_blanks or is_apart or not steps_by_one or _has_one_edge_each(counter, second, third):
        return False
    raise _ambiguous(sample, [(second, third), (counter, second)], f"{counter} may be an index")


def _has_one_edge_each(nodes: Column, targets: Column, weights: Column) -> bool:
    """Whether nodes that count up, their targets and weights make a usual sort of graph."""
    is_a_walk = targets.is_unique and nodes.overlap(targets) > 0.5  # a path, a ring, a permutation
    is_a_tree = not nodes.title and all(map(operator.gt, nodes.integers, targets.integers))
    are_small = 4 * max(weights.integers, default=0) < max(targets.integers, default=0)
    are_few = len(weights.distinct) <= max(min(len(targets.distinct) // 3, _FEW_WEIGHTS), 1)
    return is_a_walk or is_a_tree or are_small or are_few


def _are_sorted_pairs(first: Column, second: Column) -> bool:
    """Whether the second ascends wherever the first repeats, as targets do and weights do not."""
    pairs = pairwise(zip(first.integers, second.integers, strict=False))
    rises = [before[1] < after[1] for before, after in pairs if before[0] == after[0]]
    return len(rises) >= _MANY_STEPS and sum(rises) > 0.85 * len(rises)


def _refuse_an_index_of_ids(sample: Sample, able: Sequence[Column]) -> None:
    """A data frame may have had its sources made its index."""
    for index in (each for each in sample.columns if each.is_index and able):
        is_named = index.title and not names.is_unnamed(index.title)
        is_like_ids = (is_named or not index.is_unique) and not index.counts_up
        if len(able) < 2 or (
            is_like_ids and index.overlap(able[0]) and not able[0].overlap(able[1])
        ):
            pairs = [(index, able[0]), *pairwise(able[:2])]
            raise _ambiguous(sample, pairs, f"{index} is an index, and may hold the sources")


def _refuse_a_matrix(sample: Sample, columns: Sequence[Column]) -> None:
    labels = list(sample.columns[0].rows)
    is_labelled = len(labels) > 2 and labels == sample.names[1 : len(labels) + 1]
    is_square = len(columns) == sample.size if sample.is_whole else len(columns) >= sample.size
    is_bare = (
        is_square
        and sample.size > 2
        and all(each.is_numeric and not each.title for each in columns[:_MOST_COMPARED])
        and (len(columns) > 8 or all(each.distinct <= {0, 1} for each in columns))
    )
    if is_labelled or is_bare:
        raise ValueError(
            f"{sample.name} looks like an adjacency matrix, not a list of edges; import it as a "
            "SciPy sparse matrix, or pass columns=(0, 1) if its first two columns are ids"
        )


def _ambiguous(sample: Sample, pairs: Sequence[Pair], cause: str = "") -> ValueError:
    def option(pair: Pair) -> str:
        is_named = all(each.name and sample.names.count(each.name) == 1 for each in pair)
        return f"columns={tuple(each.name if is_named else each.position for each in pair)}"

    apart: list[Pair] = []  # src with dst and from with to, but not src with to
    for pair in pairs:
        if all(each is not other for each in pair for taken in apart for other in taken):
            apart.append(pair)
    pairs = apart if len(apart) > 1 else pairs
    if (
        not cause
        and any(b.position - a.position == 2 for a, b in pairs)
        and len(sample.columns) < 5
    ):
        cause = "these may be triples, with a relation in the middle"
    return ValueError(
        f"{sample.name}: {cause or 'more than one pair of columns could be source and target'}; "
        f"{sample.described()}, and {sample.first_rows()}. "
        f"Pass {' or '.join(map(option, pairs[:4]))}"
    )


def choose_node_id(sample: Sample, known: frozenset[str | int], wanted: Sequence[str]) -> Choice:
    """The column of a table of nodes that has their ids. `known` are some ids of the edges."""
    able = [each for each in sample.columns if each.kind not in (Kind.OTHER, Kind.TIME)]
    able = [each for each in able if each.name not in wanted] or able or list(sample.columns)
    usual = [each for each in sample.columns if names.is_node_id(each.title)]
    named_index = [each for each in able if each.is_index and not names.is_unnamed(each.title)]
    plain = [each for each in able if not each.is_index and each.kind is not Kind.REAL]
    choice = (usual or named_index or plain or able)[0]
    matching = [
        each
        for each in able[:_MOST_COMPARED]
        if each.is_unique and not known.isdisjoint(each.distinct)
    ]
    is_of_their_kind = {type(each) for each in known} & {type(each) for each in choice.distinct}
    if matching and not (is_of_their_kind and (choice.is_unique or usual)):
        return Choice(matching[:1], "it has ids that the edges have")
    if usual or named_index:
        return Choice([choice], "by its name" if usual else "it is the index")
    by_name = [each for each in matching if names.is_id(each.title)]
    if (
        by_name
        and choice not in by_name
        and not names.is_id(choice.title)
        and choice not in matching
    ):
        return Choice(by_name[:1], "by its name, and it has ids that the edges have")
    return Choice([choice], "the first column that can hold ids")
