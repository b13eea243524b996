"""When each piece of work runs.

A *round* is waves of calls of Python, and then phases of machine code. All threads wait for each other at the end of a
*phase*. Within one, a block of rows goes through all the work that is by rows while it is in the cache.
"""

from __future__ import annotations

from collections import defaultdict
from typing import List, NamedTuple, Sequence

from common.portable.compiler.program import Call, Loop, Work, slot_of
from common.portable.compiler.views import View

Fused = List[Work]  # loops that share one pass, or any other work alone

_SMALL = 1 << 12  # elements that are not worth a phase of their own
_MOST_FUSED_VIEWS = 20


class Phase(NamedTuple):
    by_rows: list[Fused]
    chains: list[list[Fused]]  # the other work; no chain needs another


class Round(NamedTuple):
    waves: list[list[Call]]  # a wave's functions are independent; its nodes may read each other's whole results
    phases: list[Phase]


def schedule(all_work: Sequence[Work], rows: int) -> list[Round]:
    """Everything runs as early as it can."""
    times: dict[Work, tuple[int, int]] = {}  # the round, and the wave or phase
    waves: dict[int, dict[int, list[Call]]] = defaultdict(lambda: defaultdict(list))
    phases: dict[int, dict[int, list[Work]]] = defaultdict(lambda: defaultdict(list))
    for work in all_work:
        earliest = (_earliest(work, earlier, *times[earlier], rows) for earlier in work.follows)
        number, turn = times[work] = max(earliest, default=(0, 0))
        (waves if isinstance(work, Call) else phases)[number][turn].append(work)  # type: ignore[arg-type]
    return [
        Round([wave for _, wave in sorted(waves[n].items())], [_phase(own) for _, own in sorted(phases[n].items())])
        for n in sorted({*waves, *phases})
    ]


def _earliest(work: Work, earlier: Work, number: int, turn: int, rows: int) -> tuple[int, int]:
    if isinstance(work, Call):
        if not isinstance(earlier, Call):
            return number + 1, 0
        is_inside = all(place in earlier.writes for place in _shared(work, earlier))
        return number, turn + (bool(work.function or earlier.function) or not is_inside)
    if isinstance(earlier, Call):
        return number, 0
    if work.is_by_rows and earlier.is_by_rows:
        views = [*_shared(work, earlier), *_shared(earlier, work)]
        return number, turn + (not all(view.keeps_to_its_rows(rows) for view in views))
    sizes = work.target.size, earlier.target.size
    is_one_chain = not (work.is_by_rows or earlier.is_by_rows) and (max(sizes) <= _SMALL or sizes[0] == sizes[1])
    return number, turn + (not is_one_chain)


def _shared(work: Work, other: Work) -> list[View]:
    """What `work` touches of the memory that either writes and both use."""
    written = {slot_of(place) for place in (*work.writes, *other.writes)}
    both = written & {slot_of(place) for place in (*other.reads, *other.writes, *other.views)}
    return [place for place in (*work.reads, *work.writes, *work.views) if slot_of(place) in both]  # type: ignore[misc]


def _phase(all_work: Sequence[Work]) -> Phase:
    chains: list[list[Fused]] = []
    for fused in _fuse([work for work in all_work if not work.is_by_rows]):
        follows = {earlier for work in fused for earlier in work.follows}
        joined = [chain for chain in chains if any(follows.intersection(other) for other in chain)]
        chains = [chain for chain in chains if not any(chain is other for other in joined)]
        chains.append([*(other for chain in joined for other in chain), fused])
    return Phase(_fuse([work for work in all_work if work.is_by_rows]), chains)


def _fuse(all_work: Sequence[Work]) -> list[Fused]:
    """A loop joins an earlier one over the same elements, unless it must follow something in between."""
    found: list[Fused] = []
    place_of: dict[Work, int] = {}
    for work in all_work:
        first = max((place_of.get(earlier, 0) for earlier in work.follows), default=0)
        place = next((n for n in range(first, len(found)) if _can_join(work, found[n])), len(found))
        if place == len(found):
            found.append([])
        found[place].append(work)
        place_of[work] = place
    return found


def _can_join(work: Work, fused: Fused) -> bool:
    first = fused[0]
    if not (isinstance(work, Loop) and isinstance(first, Loop)):
        return False
    if work.target.shape != first.target.shape or work.guard != first.guard:
        return False
    views = {view for other in fused for view in other.views}
    streams = {view for view in (*work.reads, work.target) if isinstance(view, View) and not view.repeats}
    if not streams & views or len(views.union(work.views)) > _MOST_FUSED_VIEWS:
        return False
    for other in fused:
        touched = {*_shared(work, other), *_shared(other, work)}
        if len(touched) > len({view.buffer for view in touched}) or any(view.repeats for view in touched):
            return False
    return True
