"""A watch first glances at everything at once. No change may look the same that way."""

import pytest

from tilewright.language.frontend.watch import Watch


@pytest.mark.parametrize(
    "change",
    [
        lambda box: box.second.insert(0, box.first.pop()),
        lambda box: box.table.update(other=box.table.pop("key")),
        lambda box: box.members.add(2),
        lambda box: setattr(box, "__dict__", vars(box) | {"first": None}),
        lambda box: setattr(type(box), "setting", 1.0),
        lambda box: setattr(type(box).__base__, "new", 1),
    ],
)
def test_a_change_is_seen_however_often_it_has_looked(change):
    box = type("Box", (type("Base", (), {}),), {"setting": 1})()
    box.first, box.second, box.table, box.members, box.size = [1, 2], [3], {"key": 1}, {1}, 1000
    watch = Watch([("box", box)])
    assert watch.changed() is None
    box.size = int("1000")  # another object, and no change
    assert watch.changed() is None
    change(box)
    assert [watch.changed(), watch.changed()] == ["box", "box"]
