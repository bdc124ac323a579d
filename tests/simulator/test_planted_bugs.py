"""Planted bugs: the simulator must report each, and pass its mended twin.

The cases in planted/ were written by a model from the manual alone, with no look at the checker. Each is a function of
one bool, which switches its mistake on.
"""

import inspect
import runpy
from pathlib import Path

import pytest

import tilewright as tw

CASES = [
    pytest.param(case, id=f"{path.stem}.{name}")
    for path in sorted((Path(__file__).parent / "planted").glob("*.py"))
    for name, case in runpy.run_path(str(path)).items()
    if inspect.isfunction(case) and not name.startswith("_")
]


@pytest.mark.parametrize("case", CASES)
def test_the_bug_is_reported(case):
    with pytest.raises(tw.SimulationError):
        case(bug=True)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.thinned
def test_the_mended_twin_passes(case):
    case(bug=False)
