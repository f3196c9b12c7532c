"""Scripts and programs written against the release keep working. Additions are free."""

import json

from tests.support import FIXTURES
from tests.support.released_interface import ANY, describe

REQUIRED = " is required"


def breaks(released, today):
    """Each released fact that no longer holds, and each argument that has become required."""
    found = []
    for subject, facts in released.items():
        now = set(today.get(subject, ()))
        now |= {f"{fact.rpartition(': ')[0]}: {ANY}" for fact in now}
        lost = [fact for fact in facts if fact not in now and not fact.endswith(REQUIRED)]
        demanded = [fact for fact in now if fact not in facts and fact.endswith(REQUIRED)]
        found += [f"{subject}: lost: {fact}" for fact in lost]
        found += [f"{subject}: new: {fact}" for fact in demanded]
    return found


def test_todays_interface_holds_all_of_the_released_one():
    released = json.loads((FIXTURES / "released_interface.json").read_text())
    found = breaks(released, describe())
    assert not found, "\n".join(found)


def test_additions_pass_and_losses_do_not():
    released = {"f": ["a is required", "x.rows: int", "x.note: any"]}
    wider = {"f": ["a defaults to 1", "x.rows: int", "x.note: str", "x.more: int"], "g": ["exists"]}
    assert breaks(released, wider) == []
    assert breaks(released, {"f": ["a is required", "b is required", "x.rows: str"]}) == [
        "f: lost: x.rows: int",
        "f: lost: x.note: any",
        "f: new: b is required",
    ]
