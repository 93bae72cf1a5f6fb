"""The order of a set of strings differs between processes. Each result here is the same whatever it is."""

import collections
import dataclasses

import fakelib
from harness import hits, refused, run

NAMES = tuple("abcdefgh")
ORDER = "it depends on the order of a set"


@dataclasses.dataclass
class Frozen:
    names: frozenset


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


@hits()
def set_that_is_sorted_counted_or_asked():
    return weighed(lambda: [*sorted(set(NAMES) - {"a"}), *"x" * len({*NAMES}), *"y" * ("a" in set(NAMES))])


@hits()
def set_of_numbers():
    return weighed(lambda: [NAMES[each] for each in set(range(5)) - {2}])
