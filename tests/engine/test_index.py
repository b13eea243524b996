import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.portable.engine import index as index_module
from common.portable.engine.index import KeyIndex
from common.portable.engine.keys import NO_KEY, plan_keys
from common.portable.engine.memory import GrowingArray, aligned_empty
from tests.engine.tables import HIGHEST, LOWEST, int64


def key_with_hash(hashed):
    """SplitMix64's finaliser, backwards."""
    for shift, inverse in ((31, 0x319642B2D24D8EC3), (27, 0x96DE1B173F119089), (30, 1)):
        hashed = (hashed ^ hashed >> shift ^ hashed >> 2 * shift) * inverse % 2**64
    return hashed - 2**64 if hashed >= 2**63 else hashed


# A bucket comes from the hash's top bits and a tag from its low ones. The last bucket makes probes wrap around.
TWINS = [key_with_hash(0xFFFFFF << 40 | n << 32 | 5) for n in range(12)]
NEIGHBOURS = [key_with_hash(top << 54 | n) for top in (0, 1, 1022, 1023) for n in range(1, 5)]
any_key = st.one_of(
    st.sampled_from(TWINS + NEIGHBOURS),
    st.sampled_from([LOWEST, HIGHEST, 0, -2, 2**32, -(2**32), 2**62]),
    st.integers(LOWEST, HIGHEST).filter(lambda key: key != NO_KEY),
)


def test_twins_share_bucket_and_tag():
    assert len(set(TWINS)) == 12
    for bits in (10, 14):
        assert len({index_module._home(key, bits) for key in TWINS}) == 1


@given(st.lists(st.tuples(st.sampled_from(["insert", "remove", "grow"]), st.lists(any_key, max_size=25)), min_size=4))
def test_index_agrees_with_a_dict(operations):
    index, model, seen, peak = KeyIndex(), {}, set(TWINS), 0
    for operation, keys in operations:
        if operation == "remove":
            index.remove(np.array([model.pop(key) for key in set(keys) if key in model], np.int32))
        else:
            keys = keys + (list(range(len(seen), len(seen) + 400)) if operation == "grow" else [])
            for key, entry in zip(keys, index.insert(int64(keys)).tolist()):
                assert model.setdefault(key, entry) == entry
        seen.update(keys)
        peak = max(peak, len(model))
        assert index.find(int64(seen)).tolist() == [model.get(key, -1) for key in seen]
        assert {key: entry for entry, key in enumerate(index.keys.tolist()) if key != NO_KEY} == model
        assert (len(index), index.extent) == (len(model), peak)


def test_a_large_index_survives_growth_and_removal():
    keys = np.random.RandomState(0).permutation(200_000).astype(np.int64) << 40
    index = KeyIndex()
    entries = np.concatenate([index.insert(part) for part in np.split(keys, 20)])
    index.remove(entries[::2].copy())
    entries[::2] = -1
    np.testing.assert_array_equal(index.find(keys), entries)
    index.reserve(10**6)
    np.testing.assert_array_equal(index.find(keys), entries)
    assert index.find(int64([NO_KEY])).tolist() == [-1]


@given(st.lists(any_key | st.integers(-3, 3), max_size=80), st.integers(1, 5))
def test_a_plan_groups_distinct_keys_by_owner(ids, owners):
    plan = plan_keys(int64(ids), owners)
    keys = plan.keys.tolist()
    assert sorted(keys) == sorted(set(ids) - {NO_KEY})
    assert [keys[place] if place >= 0 else NO_KEY for place in plan.inverse] == ids
    assert [abs(key) % owners for key in keys] == np.repeat(range(owners), plan.owner_counts).tolist()
    assert plan.occurrences().tolist() == [ids.count(key) for key in keys]


@pytest.mark.parametrize("width", [1, 3, 5000])
@pytest.mark.parametrize("hold_view", [False, True])
def test_growth_keeps_values_and_old_views(width, hold_view):
    grown = GrowingArray(np.float32, width)
    grown.reserve(2)
    grown.array[1] = 7
    view = grown.array[1:2] if hold_view else np.full(1, 7)
    grown.reserve(2_000_000 // width)
    assert grown.array.sum() == grown.array[1].sum() == 7 * width
    assert (view == 7).all()


def test_tensors_are_aligned():
    assert {aligned_empty((size, 3)).ctypes.data % 64 for size in range(1, 20)} == {0}
