"""The order in which the stages run their chunks on the micro-batches: Megatron's interleaved 1F1B, for any chunks.

It is found by playing the step through, with one unit of time for a forward and two for a backward. So it follows from
the chunks' stages alone, and every rank finds the same.
"""

import functools
from collections import Counter
from typing import NamedTuple

#: For each micro-batch, the stages of its chunks.
Routes = tuple[tuple[int, ...], ...]
#: The time that a message is taken to need, when the tasks of all stages are put into one order.
_LATENCY = 0.5


class Task(NamedTuple):
    #: If messages took no time.
    end: int
    stage: int
    batch: int
    chunk: int
    is_backward: bool

    @property
    def start(self) -> int:
        return self.end - 1 - self.is_backward


@functools.lru_cache(maxsize=64)
def timetable(routes: Routes, ranks: int, forward: bool = True, backward: bool = True) -> list[Task]:
    """Return all stages' tasks. With both directions a stage holds the activations of about `ranks` micro-batches.

    Ranks start their sends and receives in the order of this list, and so cannot block each other.
    """
    todo = {
        batch: [*((at, False) for at in range(len(route) * forward)), *((at, True) for at in range(len(route))[::-1])]
        for batch, route in enumerate(routes)
    }
    todo = {batch: own for batch, tasks in todo.items() if (own := [x for x in tasks if backward or not x[1]])}
    limits = [_held_at_most(routes[0], stage, ranks) if forward and backward else 2**30 for stage in range(ranks)]
    held, ready, free, tasks, now = Counter[int](), Counter[int](), Counter[int](), list[Task](), 0
    while todo:
        for stage in (stage for stage in range(ranks) if free[stage] <= now):
            waiting = [(x, *own[0]) for x, own in todo.items() if routes[x][own[0][0]] == stage and ready[x] <= now]
            # The oldest micro-batch may always go on, or a stage that is full could wait for good.
            forwards = [x for x in waiting if not x[2] and (held[stage] < limits[stage] or x[0] == min(todo))]
            backwards = [x for x in waiting if x[2]]
            if forwards and (held[stage] < limits[stage] or not backwards):
                batch, chunk, is_backward = min(forwards, key=lambda x: (x[0] // ranks, x[1], x[0]))
            elif backwards:
                batch, chunk, is_backward = min(backwards, key=lambda x: (x[0] // ranks, -x[1], x[0]))
            else:
                continue
            ready[batch] = free[stage] = now + 1 + is_backward
            tasks.append(Task(free[stage], stage, batch, chunk, is_backward))
            held[stage] += -1 if is_backward else 1
            del todo[batch][0]
            todo = {batch: own for batch, own in todo.items() if own}
        now += 1
    return _with_slack_shared(tasks)


def _with_slack_shared(tasks: list[Task]) -> list[Task]:
    """Sort tasks by a time between their earliest and their latest end, if messages take time.

    Messages both ways then have some slack, so a stage starts to receive a task's input before the task ahead of it.
    """
    from_start, from_end = _ends(sorted(tasks)), _ends(sorted(tasks, reverse=True))
    return sorted(tasks, key=lambda task: (from_start[task] + 3 * (task.end - task.start - from_end[task]), task))


def _ends(tasks: list[Task]) -> dict[Task, float]:
    """Return when each task ends, if it follows those before it on its stage and in its micro-batch."""
    ends, free, ready = dict[Task, float](), dict[int, float](), dict[int, float]()
    for task in tasks:
        ends[task] = max(free.get(task.stage, 0), ready.get(task.batch, 0)) + task.end - task.start
        free[task.stage], ready[task.batch] = ends[task], ends[task] + _LATENCY
    return ends


def _held_at_most(route: tuple[int, ...], stage: int, ranks: int) -> int:
    """Return how many chunks a stage may have run forward and not yet backward.

    One for each chunk from its first on keeps it busy. As in Megatron, an interleaved pipeline gets one more for each
    later stage, which leaves its many messages time to travel.
    """
    if stage not in route:
        return 1
    return len(route) - route.index(stage) + (ranks - 1 - stage) * (len(route) > ranks)


def idle_share(tasks: list[Task], ranks: int) -> float:
    """Return the share of the step for which a stage waits, on average."""
    return 1 - sum(task.end - task.start for task in tasks) / (ranks * max(tasks).end)


def most_held(tasks: list[Task], stage: int) -> Counter[int]:
    """Return for each chunk of a stage how many micro-batches' activations it holds, when the stage holds the most."""
    held, most = Counter[int](), Counter[int]()
    for task in (task for task in tasks if task.stage == stage):
        held[task.chunk] += -1 if task.is_backward else 1
        most = max(most, +held, key=Counter.total)
    return most
