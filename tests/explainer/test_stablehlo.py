"""Reading the text of a module."""

from types import SimpleNamespace

import pytest

from jaxcache_cli.explainer.programs.stablehlo import RecordedProgram


def operations_with(location):
    text = f"^bb0(%arg2: tensor<f32>{location}, %arg3: tensor<f32>{location}):"
    program = RecordedProgram(SimpleNamespace(text=text, header={"function": None}, facts={"large_constants": []}))
    return [operation.text for operation in program.operations]


@pytest.mark.parametrize(
    "location",
    [
        "#loc4",
        "unknown",
        '"x"',
        '"scatter-add:"(#loc41)',
        '"f (1).py":3:4 to :9',
        "callsite(#loc1 at #loc2)",
        '"a"(callsite("b"("f.py":1:2) at "c"(#loc3)))',
    ],
)
def test_a_location_is_no_part_of_an_operation(location):
    assert operations_with(f" loc({location})") == ["^bb0(%arg2: tensor<f32>, %arg3: tensor<f32>):"]
