from hypothesis import given
from hypothesis import strategies as st

from harness.workers.blame import Play, judge
from harness.workers.death import Death


@given(st.integers(1, 40), st.data())
def test_whatever_the_evidence_only_killers_are_convicted_and_all_are(count, data):
    """Evidence may be missing, or may name suspects at random. It is never a proof against an innocent."""
    numbers = st.sampled_from(range(count))
    killers = data.draw(st.sets(numbers, max_size=4))
    plays = [Play(number=number, is_one_episode=data.draw(st.booleans())) for number in range(count)]
    workers = [(plays, False)]
    convicted = set()
    deaths = 0
    while workers:
        present, is_apart = workers.pop()
        if not (killing := [play.number for play in present if play.number in killers]):
            continue
        deaths += 1
        assert deaths <= len(killers) * 10
        is_proved = data.draw(st.booleans())
        suspects = killing[:1] if is_proved else data.draw(st.lists(numbers, max_size=3))
        death = Death(
            how="died",
            suspects=tuple(suspects),
            is_proved=is_proved,
            hogs=tuple(data.draw(st.sets(numbers, max_size=2))),
        )
        verdict = judge(death, present, had_it_alone=is_apart and len(present) == 1)
        convicted |= {verdict.guilty.number} if verdict.guilty else set()
        placed = [verdict.guilty, *(play for lot in verdict.apart for play in lot)]
        workers += [(lot, True) for lot in verdict.apart]
        workers.append(([play for play in present if play not in placed], False))
    assert convicted == killers
