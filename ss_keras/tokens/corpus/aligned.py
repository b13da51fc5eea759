"""Pairs from two files whose lines translate each other, and the checks that they still do."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from statistics import NormalDist, fmean

from ss_keras.errors import InputError
from ss_keras.tokens.corpus.lines import MAX_LINE_CHARACTERS, TOO_LONG, Entry, Path, read_file

_FALSE_ALARMS = 0.01  # For a whole corpus whose sides have unrelated lengths; far fewer otherwise.
_LEAST_VARIANCE = 0.005  # So that a few pairs that agree by chance prove nothing.
_WIDEST_SHIFT = 10


def read_aligned(source: Path, target: Path, encoding: str) -> Iterator[Entry]:
    """Pairs the lines of two files, and refuses the files at the end if their lengths differ."""
    limit = MAX_LINE_CHARACTERS + 1
    files = [read_file(path, encoding, limit) for path in (source, target)]
    source_count = target_count = 0
    for number, (left, right) in enumerate(zip_longest(*files, fillvalue=""), 1):
        source_count = number if left.strip() else source_count
        target_count = number if right.strip() else target_count
        yield number, TOO_LONG if limit in (len(left), len(right)) else (left, right)
    if source_count != target_count:
        raise InputError(
            f"The files are not aligned: {source} has {source_count} lines and {target} has "
            f"{target_count}, not counting blank lines at the end. Each line of one must "
            "translate the same line of the other."
        )


def refuse_shift(entries: Iterable[Entry], *names: object) -> Iterator[Entry]:
    """Refuses the lines between a blank on each side, if their lengths agree better when moved."""
    stretch: deque[tuple[int, int]] = deque(maxlen=200)  # Lengths, since the last blank.
    side = start = blanks = trials = 0
    worst = 0.0, ""
    for number, pair in entries:
        yield number, pair
        sizes = (0, 0) if isinstance(pair, str) else (len(pair[0].strip()), len(pair[1].strip()))
        if any(sizes):
            stretch.append(sizes)
        if sizes.count(0) != 1:
            continue
        if sizes[side]:  # This blank is on the other side, so it could undo a shift.
            place = f"line {start} of {names[side]} and line {number} of {names[1 - side]}"
            late, early = ([row[i] for row in stretch] for i in (side, 1 - side))
            for shift in range(1, min(blanks, _WIDEST_SHIFT, len(stretch) - 4) + 1):
                gain = _variance(early, late) / _variance(early, late[shift:])
                # Fisher's z for two variances, in standard deviations.
                worst = max(worst, (math.log(gain) * math.sqrt(len(stretch) - 2) / 2, place))
                trials += 1
            side, blanks = 1 - side, 0
        start, blanks, stretch = number, blanks + 1, deque([sizes], stretch.maxlen)
    if trials and worst[0] > NormalDist().inv_cdf(1 - _FALSE_ALARMS / trials):
        raise InputError(
            f"The sides are not aligned: {worst[1]} are blank, and the lengths of the lines "
            "between them show a shift. Delete the blank lines. If the pairs are right as they "
            "stand, delete the lines opposite them too."
        )


def _variance(left: list[int], right: list[int]) -> float:
    ratios = [math.log(a / b) for a, b in zip(left, right, strict=False) if a and b]
    return fmean(ratio**2 for ratio in ratios) - fmean(ratios) ** 2 + _LEAST_VARIANCE
