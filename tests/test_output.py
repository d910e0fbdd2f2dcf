import pytest

from reagent_lite import output
from reagent_lite.errors import InputError
from reagent_lite.output import atomic_file, atomic_folder


def ours(folder):
    return (folder / "mark").exists()


@pytest.mark.parametrize("in_one_step", [True, False])
def test_our_own_folder_is_replaced_whole(in_one_step, tmp_path, monkeypatch):
    if not in_one_step:
        monkeypatch.setattr(output, "_exchange", lambda *_: False)
    for name in ("first", "second"):
        with atomic_folder(tmp_path / "out", ours) as scratch:
            (scratch / "mark").touch()
            (scratch / name).touch()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["mark", "out", "second"]


def test_a_failure_leaves_the_old_output_and_no_new_folders(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(ZeroDivisionError), atomic_file(tmp_path / "file") as scratch:
        scratch.write_text("new")
        raise ZeroDivisionError
    with pytest.raises(ZeroDivisionError), atomic_folder(tmp_path / "a" / "b", ours):
        raise ZeroDivisionError
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_what_is_not_ours_is_refused(tmp_path):
    (tmp_path / "file").write_text("theirs")
    cases = {
        tmp_path: "did not write",
        tmp_path / "file": "is a file",
        tmp_path / "file/x": "Cannot",
    }
    for path, named in cases.items():
        with pytest.raises(InputError, match=named), atomic_folder(path, ours):
            pass
    assert (tmp_path / "file").read_text() == "theirs"
