import errno
import fcntl
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from inspect import getsource
from pathlib import Path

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


def write(path, name):
    with atomic_folder(path, ours) as scratch:
        (scratch / "mark").touch()
        (scratch / name).mkdir()


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def python(script, *arguments, before=(), **options):
    """Runs a script that has the names of `output`, and of this file's `write`."""
    preamble = "import os, sys; from reagent_lite.output import *; ours = lambda _: True\n"
    command = [*before, sys.executable, "-c", preamble + getsource(write) + script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def test_the_working_directory_is_filled_and_stays_the_same_folder(tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    for name in ("first", "second"):
        write(".", name)
    assert names(Path()) == ["mark", "second"]
    assert names(tmp_path) == ["out"]


def mounted(mount, script, folder):
    """Runs the script in a mount namespace of its own, after `mount ... folder`."""
    if subprocess.run(["sh", "-c", "unshare -m true"], capture_output=True).returncode:
        pytest.skip("mounting needs privileges")
    shell = ["unshare", "-m", "sh", "-c", f'mount {mount} "$0" && exec "$@"', folder]
    return python(script, folder, before=shell)


@pytest.mark.parametrize("mount", ["-t tmpfs tmpfs", '--bind "$0"'])
def test_a_mount_point_is_filled(mount, tmp_path):
    (tmp_path / "out").mkdir()
    script = "for n in 'ab': write(sys.argv[1], n)\nprint(sorted(os.listdir(sys.argv[1])))"
    assert mounted(mount, script, tmp_path / "out").stdout == "['b', 'mark']\n"
    assert names(tmp_path) == ["out"]


def test_a_new_volume_counts_as_empty_and_keeps_its_lost_and_found(tmp_path):
    script = """
ours = lambda folder: contents(folder) == {"mark", "a"}
os.mkdir(sys.argv[1] + "/lost+found")
for name in "ab":
    write(sys.argv[1], name)
print(sorted(os.listdir(sys.argv[1])))
"""
    assert mounted("-t tmpfs tmpfs", script, tmp_path).stdout == "['b', 'lost+found', 'mark']\n"


def test_a_full_disk_is_named_and_the_old_file_is_kept(tmp_path):
    script = """
file = Path(sys.argv[1], "weights")
file.write_text("old")
try:
    with atomic_file(file) as partial:
        partial.write_bytes(bytes(100_000))
except InputError as error:
    print(error, os.listdir(sys.argv[1]), file.read_text())
"""
    printed = mounted("-t tmpfs -o size=64k tmpfs", script, tmp_path).stdout
    assert printed.startswith(f"Cannot write {tmp_path / 'weights'}: No space left on device.")
    assert printed.endswith("['weights'] old\n")


@pytest.mark.parametrize("exists", [False, True])
def test_a_second_writer_is_refused_until_the_first_is_done(exists, tmp_path):
    out = tmp_path / "out"
    if exists:
        write(out, "first")
    with output.claim(out):
        assert "Another command is writing" in python("write(sys.argv[1], 'x')", out).stderr
        with ThreadPoolExecutor() as pool, pytest.raises(InputError, match="Another command"):
            pool.submit(write, out, "x").result()
        write(out, "mine")
    assert names(out) == ["mark", "mine"]
    assert python("write(sys.argv[1], 'x')", out).returncode == 0


def test_a_lock_is_taken_on_a_file_that_is_open_for_writing(tmp_path, monkeypatch):
    """NFS refuses an exclusive lock on any other."""
    modes = []
    monkeypatch.setattr(fcntl, "flock", lambda fd, _: modes.append(fcntl.fcntl(fd, fcntl.F_GETFL)))
    write(tmp_path / "out", "first")
    assert {mode & os.O_ACCMODE for mode in modes} == {os.O_WRONLY}


@pytest.mark.parametrize("staging", ["beside", "inside"])
def test_a_kill_at_any_rename_leaves_the_old_output_or_the_new(staging, tmp_path):
    script = """
import reagent_lite.output
reagent_lite.output._exchange = lambda *_: False  # as on NFS
rename, left = os.rename, [int(sys.argv[2])]
def dying(*paths):
    left[0] -= 1
    if left[0] < 0:
        os.kill(os.getpid(), 9)
    rename(*paths)
os.rename = dying
write(sys.argv[1], "second")
"""
    out, found = tmp_path / "out", []
    for renames in range(10):
        write(out, "first")
        done = python(script, out, str(renames), cwd=out if staging == "inside" else tmp_path)
        with output.claim(out):
            pass
        assert names(tmp_path) == ["out"]
        found.append(names(out))
        if done.returncode == 0:
            break
        assert done.returncode == -9
    assert len(found) > 2
    assert found[0] == ["first", "mark"] and found[-1] == ["mark", "second"]
    assert all(each in (found[0], found[-1]) for each in found)


def test_scratch_of_a_killed_process_is_removed_and_that_of_a_live_one_is_not(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with output.scratch_folder() as live:
        python("with scratch_folder(): os.kill(os.getpid(), 9)")
        assert len(list(tmp_path.glob("reagent-lite-*"))) == 2
        with output.scratch_folder() as fresh:
            assert set(tmp_path.glob("reagent-lite-*")) == {live, fresh}
    assert names(tmp_path) == []


def test_without_locks_no_scratch_is_taken_for_abandoned(tmp_path, monkeypatch, caplog):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "as on Lustre without its flock option")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with output.scratch_folder() as live, output.scratch_folder():
        assert live.is_dir()
    assert names(tmp_path) == []
    assert caplog.text.count("cannot be locked") == 1


def test_leftovers_within_a_folder_are_removed(tmp_path):
    python("with atomic_file('a') as f: f.touch(); os.kill(os.getpid(), 9)", cwd=tmp_path)
    assert names(tmp_path) and not output.contents(tmp_path)
    output.remove_leftovers(tmp_path)
    assert names(tmp_path) == []
