"""A kernel, and a program that calls it, see a change in anything that was compiled in."""

import functools

import pytest

import treadle as td
from treadle import Array, f32


def a_new_keyword():
    add = functools.partial(lambda a, b=0.0: a + b, a=1.0)
    return lambda: add(), lambda: add.keywords.update(b=1.0)


def the_truth_of_a_dict():
    options = {}
    return lambda: 2.0 if options else 1.0, lambda: options.update(a=1)


def the_truth_of_an_object():
    class Switch:
        is_on = False

        def __bool__(self):
            return self.is_on

    switch = Switch()
    return lambda: 2.0 if switch else 1.0, lambda: setattr(switch, "is_on", True)


def a_dict_that_computes_its_items():
    class Scaled(dict):
        scale = 1.0

        def __getitem__(self, key):
            return self.scale * super().__getitem__(key)

    table = Scaled(a=1.0)
    return lambda: table["a"], lambda: setattr(table, "scale", 2.0)


def a_property_of_a_struct():
    @td.struct
    class Box:
        side: f32

        @property
        def size(self):
            return self.side

    def doubled(self):
        return 2 * self.side

    return lambda: Box(1.0).size, lambda: setattr(Box, "size", property(doubled))


@pytest.mark.parametrize(
    "make",
    [
        a_new_keyword,
        the_truth_of_a_dict,
        the_truth_of_an_object,
        a_dict_that_computes_its_items,
        a_property_of_a_struct,
    ],
)
def test_a_change_is_seen(cpu, make):
    read, change = make()

    @td.kernel
    def store(out: Array[f32]) -> None:
        out[0] = read()

    @td.program
    def program(out):
        store(out)

    for expected in (1, 2):
        for run in (program, store):
            run(out := td.zeros(1))
            assert out.read()[0] == expected
        if expected == 1:
            change()
