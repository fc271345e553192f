"""The time that `overlap` would take if the harness itself took none. It shares no code with the scheduler.

Tasks start in order, as soon as the staleness limit leaves them a step to be trained in, and wait in line for a slot.
A step starts at the first moment at which finished groups fill it and leave every other group a place in time.
"""

import heapq


def ideal_seconds(groups, *, per_step, staleness, slots, step_seconds):
    """`groups` has each task's episode times."""
    steps = len(groups) // per_step
    free_at = [0.0] * slots
    waiting = []  # For each group that is not trained yet: its last step, and when it ends.
    started = 0
    now = 0.0
    for step in range(steps):
        last_step = min(step + staleness, steps - 1)
        for episodes in groups[started : (last_step + 1) * per_step]:
            ends = []
            for seconds in episodes:
                ends.append(max(now, heapq.heappop(free_at)) + seconds)
                heapq.heappush(free_at, ends[-1])
            waiting.append((last_step, max(ends)))
        started = (last_step + 1) * per_step
        for moment in sorted(max(now, end) for _, end in waiting):
            batch = sorted(group for group in waiting if group[1] <= moment)[:per_step]
            left = sorted(group for group in waiting if group not in batch)
            if len(batch) == per_step and all(
                step + 1 + place // per_step <= last for place, (last, _) in enumerate(left)
            ):
                break
        waiting = left
        now = moment + step_seconds
    return now
