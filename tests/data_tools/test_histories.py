import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from data_tools.events.histories import END_OF_TIME, History

TIMES = st.one_of(st.integers(0, 6), st.just(END_OF_TIME - 1))


def before(events, user, time, length):
    history = History.of(*np.array(events, np.int64).reshape(-1, 3).T)
    return history.before(np.array([user]), np.array([time]), length)[0].tolist()


def test_a_history_keeps_the_newest_and_nothing_from_the_same_moment():
    events = [(1, 13, 30), (1, 11, 10), (0, 99, 15), (1, 14, 40), (1, 12, 20), (1, 15, 40), (2, 98, 5)]
    assert before(events, 1, 40, 2) == [12, 13]
    assert before(events, 1, 40, 5) == [11, 12, 13, -1, -1]
    assert before(events, 1, 10, 2) == [-1, -1]


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 99), TIMES), max_size=30),
    st.integers(0, 4),
    st.one_of(TIMES, st.just(END_OF_TIME)),
    st.integers(1, 5),
)
def test_histories_agree_with_a_plain_search(events, user, time, length):
    earlier = [item for who, item, when in sorted(events, key=lambda event: event[2]) if who == user and when < time]
    assert before(events, user, time, length) == (earlier[-length:] + [-1] * length)[:length]
