"""Where to cut a sequence of nodes into stages of about equal size, with few bytes crossing."""

import bisect
import math
from collections import Counter, deque
from collections.abc import Hashable, Mapping, Sequence

Load = Mapping[Hashable, int]
"""What one node needs in its stage, with the sizes. Nodes that need the same thing share it within a stage."""

_SLACK = 1.1
"""How much larger than it must be the largest stage may get, for the sake of a cheaper cut."""
_TIME_SLACK = 1.02
_FLOORS = (0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05, 0.01, 0)
"""The least that a stage should hold, as a share of the largest: the first of these that can be had."""


def fewest_stages(loads: Sequence[Load], costs: Sequence[float], limit: int) -> float:
    """Count the stages that the limit needs, or infinity. `costs[at]` is that of a cut before node `at`."""
    return _fewest(_earliest_starts(loads, limit), costs)


def _fewest(starts: Sequence[int], costs: Sequence[float]) -> float:
    end, count = len(starts) - 1, 0
    while end > 0:
        start = next((at for at in range(starts[end], end) if costs[at] < math.inf), None)
        if start is None:
            return math.inf
        end, count = start, count + 1
    return count


def least_limit(loads: Sequence[Load], costs: Sequence[float], count: int) -> int:
    """The size of the largest of `count` stages, at best."""
    total = sum({item: size for load in loads for item, size in load.items()}.values())
    return bisect.bisect(range(total), False, key=lambda limit: fewest_stages(loads, costs, limit) <= count)


def balanced_cuts(loads: Sequence[Load], costs: Sequence[float], count: int, limit: float) -> list[int]:
    """The first node of each of `count` stages, and the end. There must be such stages within the limit."""
    best = least_limit(loads, costs, count)
    starts = _earliest_starts(loads, int(min(best * _SLACK, limit)))
    attempts = (_cheapest(costs, starts, _earliest_starts(loads, int(best * floor)), count) for floor in _FLOORS)
    return next(filter(None, attempts))


def balanced_cuts_by_time(
    times: Sequence[Load], loads: Sequence[Load], costs: Sequence[float], count: int, limit: int | None
) -> list[int]:
    """Cut into `count` stages within the limit, so that the slowest, which sets the throughput, is quickest."""
    fitting = [0] * len(costs) if limit is None else _earliest_starts(loads, limit)

    def starts(time: float) -> list[int]:
        return list(map(max, fitting, _earliest_starts(times, int(time))))

    total = sum(sum(each.values()) for each in times)
    best = bisect.bisect(range(total), False, key=lambda time: _fewest(starts(time), costs) <= count)
    return _cheapest(costs, starts(best * _TIME_SLACK), range(len(costs)), count)


def _earliest_starts(loads: Sequence[Load], limit: int) -> list[int]:
    """For each end, the first node from which a stage stays within the limit."""
    starts, start, size = [0], 0, 0
    users: Counter[Hashable] = Counter()
    for load in loads:
        size += sum(nbytes for item, nbytes in load.items() if not users[item])
        users.update(load.keys())
        while size > limit:
            users.subtract(loads[start].keys())
            size -= sum(nbytes for item, nbytes in loads[start].items() if not users[item])
            start += 1
        starts.append(start)
    return starts


def _cheapest(costs: Sequence[float], earliest: Sequence[int], too_late: Sequence[int], count: int) -> list[int]:
    """A shortest path of `count` steps, each from within `range(earliest[end], too_late[end])`; empty if none."""
    spent = [0.0] + [math.inf] * (len(costs) - 1)
    choices: list[list[int]] = []
    for _ in range(count):
        window: deque[int] = deque()  # the starts that may yet be the cheapest, in rising order of cost
        offered, chosen, following = 0, [0] * len(costs), [math.inf] * len(costs)
        for end in range(len(costs)):
            for start in range(offered, too_late[end]):
                while window and spent[window[-1]] > spent[start]:
                    window.pop()
                window.append(start)
            offered = too_late[end]
            while window and window[0] < earliest[end]:
                window.popleft()
            if window:
                chosen[end], following[end] = window[0], spent[window[0]] + costs[end]
        spent = following
        choices.append(chosen)
    cuts = [len(costs) - 1]
    for chosen in reversed(choices):
        cuts.append(chosen[cuts[-1]])
    return cuts[::-1] if spent[-1] < math.inf else []
