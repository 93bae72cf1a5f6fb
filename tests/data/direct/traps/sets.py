"""The order of a set of strings differs between processes. Each result here is the same whatever it is."""

import collections
import dataclasses
import itertools

import fakelib
import jax
from harness import hits, refused, run

NAMES = tuple("abcdefgh")
ORDER = "it depends on the order of a set"


@dataclasses.dataclass
class Frozen:
    names: frozenset


def grouped():
    groups = collections.defaultdict(set)
    for name in NAMES:
        groups["all"].add(name)
    return groups


def merged():
    groups = collections.defaultdict(set)
    for name in NAMES:
        groups["all"] |= {name}
    return groups


def shouted(names):
    return [name.upper() for name in names]


def weighed(listing):
    """As when a program labels a result by going through the same set again."""

    def weight():
        return sum(place * ord(name) for place, name in enumerate(listing(), 1))

    return run(lambda x: x + weight()) - weight()


@refused(ORDER, at=None)
def loop_over_a_new_set():
    return weighed(lambda: [each.upper() for each in set(NAMES)])


@refused(ORDER, at=None)
def list_of_a_difference():
    return weighed(lambda: list(set(NAMES) - {"a"}))


@refused(ORDER, at=None)
def unpacking_of_a_new_set():
    return weighed(lambda: [*set(NAMES)])


@refused(ORDER, at=None)
def literal_set():
    return weighed(lambda: [each.upper() for each in {"a", "b", "c"}])


@refused(ORDER, at=None)
def difference_of_keys():
    return weighed(lambda: tuple(dict.fromkeys(NAMES).keys() - {"a"}))


@refused(ORDER, at=None)
def joining_of_a_set():
    return weighed(lambda: "-".join(set(NAMES)).split("-"))


@refused(ORDER, at=None)
def set_that_is_not_the_first_argument():
    return weighed(lambda: [name for _, name in zip(NAMES, set(NAMES), strict=True)])


@refused(ORDER, at=None)
def pop_from_a_set():
    return weighed(lambda: [set(NAMES).pop()])


@refused(ORDER, at=None)
def text_of_a_set():
    return weighed(lambda: f"{set(NAMES)}"[2::5])


@refused(ORDER, at=None)
def sorting_with_ties():
    return weighed(lambda: sorted(set(NAMES), key=len))


@refused(ORDER, at=None)
def set_that_python_goes_through():
    return weighed(lambda: list(collections.Counter(set(NAMES))))


@refused(ORDER, at=None)
def set_in_a_dataclass_that_is_made_a_dict():
    return weighed(lambda: list(dataclasses.asdict(Frozen(frozenset(NAMES)))["names"]))


@refused(ORDER, at=None)
def set_that_a_library_goes_through():
    return weighed(lambda: fakelib.distinct(NAMES))


@refused(ORDER, at=None)
def unpacking_of_a_set_in_a_dict():
    return weighed(lambda: [*grouped()["all"]])


@refused(ORDER, at=None)
def joining_of_a_set_in_a_dict():
    return weighed(lambda: "".join(grouped()["all"]))


@refused(ORDER, at=None)
def helper_that_was_given_lists_before():
    return weighed(lambda: [shouted(each) for each in [NAMES] * 300] and shouted(set(NAMES)))


@refused(ORDER, at=None)
def set_in_a_list_that_native_code_goes_through():
    return weighed(lambda: list(itertools.chain.from_iterable([set(NAMES)])))


@refused(ORDER, at=None)
def dict_that_is_filled_from_a_comprehension():
    return weighed(lambda: dict({(name, 1) for name in NAMES}))


@refused(ORDER, at=None)
def set_that_a_library_returns():
    return weighed(lambda: [*fakelib.as_set(NAMES)])


@refused(ORDER, at=None)
def set_that_is_filled_by_an_operator():
    return weighed(lambda: [*merged()["all"]])


@refused(ORDER, at=None)
def sets_that_native_code_makes():
    return weighed(lambda: list(itertools.chain.from_iterable(map(set, [NAMES]))))


@refused(ORDER, at=None)
def set_that_is_a_leaf_of_a_tree():
    return weighed(lambda: jax.tree.map(list, {"all": set(NAMES)})["all"])


@hits()
def sets_that_are_being_filled_or_are_kept_for_asking():
    def listing():
        frozen = set(NAMES[:3])
        kept = [name for name, _ in zip(NAMES, NAMES, strict=True) if name not in frozen]
        return [*kept, *sorted({f"{name}.0".split(".")[0] for name in NAMES} - set({"a": 1}.keys()))]

    return weighed(listing)


@hits()
def locals_that_the_trace_goes_through():
    def step(x, first=1.0, second=2.0):
        given, total = locals(), 0
        for _, value in given.items():
            total += value
        return total

    return run(step)


@hits()
def set_that_is_sorted_counted_or_asked():
    return weighed(lambda: [*sorted(set(NAMES) - {"a"}), *"x" * len({*NAMES}), *"y" * ("a" in set(NAMES))])


@hits()
def set_of_numbers():
    return weighed(lambda: [NAMES[each] for each in set(range(5)) - {2}])
