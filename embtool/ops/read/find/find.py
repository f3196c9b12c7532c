"""`find`: one pass over a source, which gives the rows that answer a question."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypedDict

import numpy as np

from embtool.engine.move import move
from embtool.engine.plan import Transfer
from embtool.engine.run import DEFAULT_RUN, Run
from embtool.engine.source import Keys, Source
from embtool.errors import BadInput, unknown
from embtool.layout.placement import Block, Placement
from embtool.ops.read.diff import Tolerance
from embtool.ops.read.find import questions
from embtool.ops.read.find.collecting import AllHits, TopHits
from embtool.ops.read.find.questions import Question
from embtool.ops.read.keys import KeyFinder, keys_of_rows, required_keys
from embtool.ops.shorthands import PickLike, as_pick
from embtool.ops.sources import ALL, only_table, open_source
from embtool.reprs import brief_repr
from embtool.rows.readers import RowReader, pieces
from embtool.rows.sorting.key_lists import KEY_BATCH, KeyText
from embtool.storage.inputs import PathLike
from embtool.units import whole_number

_USUAL_TOP = 10
_FEW_KEYS = 1024  # These stay in memory, so that many small tables need no file each.


class FoundRow(TypedDict):
    id: int
    key: str | None
    score: float


@dataclass(frozen=True, eq=False)
class FoundRows:
    """One table's answer. Iterating streams its rows, each with an `id`, a `key` and a `score`.

    count: how many rows answer the question, which may be more than `top` lets through.
    """

    name: str
    count: int
    _ids: RowReader = field(repr=False)
    _scores: RowReader = field(repr=False)
    _keys: Iterable[str] | None = field(repr=False)

    def __iter__(self) -> Iterator[FoundRow]:
        keys = itertools.repeat(None) if self._keys is None else iter(self._keys)
        chunks = (reader.chunks(KEY_BATCH) for reader in (self._ids, self._scores))
        for ids, scores in zip(*chunks, strict=True):
            for id, score, key in zip(ids.tolist(), scores.tolist(), keys, strict=False):
                yield {"id": id, "key": key, "score": score}

    @property
    def ids(self) -> np.ndarray:
        return self._ids.slice(0, self._ids.rows)

    @property
    def scores(self) -> np.ndarray:
        return self._scores.slice(0, self._scores.rows)

    @property
    def keys(self) -> list[str] | None:
        return None if self._keys is None else list(self._keys)


@dataclass(frozen=True)
class Found:
    """The result of `find`, with an entry for each table that could be asked."""

    tables: Sequence[FoundRows]

    __repr__ = brief_repr


def find(
    source: PathLike,
    *,
    unhealthy: bool = False,
    untrained: bool = False,
    changed: PathLike | None = None,
    unchanged: PathLike | None = None,
    largest: bool = False,
    near: int | None = None,
    near_key: str | None = None,
    top: int | None = None,
    atol: float = 0.0,
    rtol: float = 0.0,
    only: str | None = None,
    pick: PickLike = ALL,
    run: Run = DEFAULT_RUN,
) -> Found:
    """Find the rows of each picked table that answer one question.

    `unhealthy` rows are those that `verify` objects to, and `untrained` ones have their initial
    slots. Their score, like that of the `largest`, is their norm. `changed` and `unchanged` compare
    parameters with another source's, as `diff` does but by key if both have keys, and score the
    distance. `near` and `near_key` score every other row by its cosine similarity to one row.

    With `top`, the highest scores come first; it defaults to 10 for the largest and the nearest.
    Otherwise all rows come in id order. `only` asks for the `ids` or the `keys` of just one table.
    """
    pick = as_pick(pick)
    # A hash table's keys are numbers too, so only the argument's name says which is meant.
    rows: list[int | str] = [] if near is None else [whole_number(near, "--near")]
    if near_key is not None:
        rows.append(str(near_key))
    others = [other for other in (changed, unchanged) if other is not None]
    if unhealthy + untrained + largest + len(rows) + len(others) != 1:
        raise BadInput(
            "find needs one of: --unhealthy, --untrained, --changed OTHER, --unchanged OTHER, "
            "--largest, --near ID, --near-key K."
        )
    if top is not None and top < 1:
        raise BadInput(f"--top must be 1 or more, not {top}.")
    tolerance = Tolerance(atol, rtol)
    if not (others or tolerance.is_exact):
        raise BadInput("--atol and --rtol go with --changed or --unchanged.")
    run.warn_of_guards("finding rows")
    opened = open_source(source, pick, everything=True)
    run.group.agree("source", opened.identity)
    _check_only(opened, only)
    if unhealthy:
        asked = questions.unhealthy(opened)
    elif untrained:
        asked = questions.untrained(opened)
    elif largest:
        asked, top = questions.largest(opened), top or _USUAL_TOP
    elif rows:
        asked, top = questions.near(opened, rows[0]), top or _USUAL_TOP
    else:
        other = open_source(others[0], pick, everything=True)
        run.group.agree("other source", other.identity)
        asked = questions.compared(opened, other, tolerance, changed=changed is not None)
    keys = {name: None if only == "ids" else opened.tables[name].keys for name in asked}
    return Found(list(_search(asked, keys, top, run)))


def _check_only(source: Source, only: str | None) -> None:
    if only == "keys":
        required_keys(only_table(source), source.name)
    elif only == "ids":
        only_table(source)
    elif only is not None:
        raise unknown("--print", only, ("ids", "keys"))


def _search(
    asked: Mapping[str, Question], keys: Mapping[str, Keys | None], top: int | None, run: Run
) -> Iterator[FoundRows]:
    rows = [min(reader.rows for reader in question.readers) for question in asked.values()]
    hits = TopHits(top, [item.nan_rank for item in asked.values()]) if top else AllHits(rows)

    def ask(table: int, question: Question, block: Block, values: list[np.ndarray]) -> None:
        for part in pieces(values[0]):
            rows = [item[part] for item in values]
            first = block.start + part.start
            with np.errstate(all="ignore"):
                ids, scores = question.answer(np.arange(first, first + len(rows[0])), rows)
            if len(ids):
                hits.add(table, ids, scores)

    transfers = [
        Transfer(question.readers, functools.partial(ask, table, question), Placement(rows[table]))
        for table, question in enumerate(asked.values())
    ]
    move(transfers, run, "searching")
    for name, (count, ids, scores) in zip(asked, hits.results(run.group), strict=True):
        yield FoundRows(name, count, ids, scores, _keys_found(keys[name], ids, in_id_order=not top))


def _keys_found(keys: Keys | None, ids: RowReader, *, in_id_order: bool) -> Iterable[str] | None:
    """Read the rows' keys now, since the source may be gone by the time that they are wanted."""
    if keys is None:
        return None
    if in_id_order and ids.rows > _FEW_KEYS:
        return KeyText(keys_of_rows(keys, ids))
    return KeyFinder(keys).take(ids.slice(0, ids.rows))
