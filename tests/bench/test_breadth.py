from bench.breadth import library, pictures
from bench.breadth.tables import tables
from tests.support.models import SCENES


def test_a_bundle_is_measured_beside_its_source_and_tabulated(toy_bundle, tmp_path, monkeypatch):
    for size in pictures.SIZES:
        monkeypatch.setitem(pictures.SIZES, size, (128, 96))
    monkeypatch.setattr(library, "COUNTS", (10,))
    folder = pictures.write_folder(tmp_path / "many", SCENES[0], {"1080p": 5})
    found = library.everything({"bundle": toy_bundle, "photo": SCENES[0], "seconds": 0, "cpu_time": True}, folder)
    assert [*found["batches"]] == [1, 2] and found["folder"]["images"] == 5
    assert [cell["detections"] for cell in found["crowds"].values()][:2] == [0, 3]
    assert not any(cell["unmatched"] for cell in found["sizes"].values())
    assert "\n".join(tables({"a|b": found})).count("\n| a\\|b | ") == 7
