import os
import signal

import pytest

from fasttucker.io.atomic import atomic
from tests.processes import start


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic(path) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(os.name == "nt", reason="Windows ends a process without a signal")
def test_sigterm_during_a_write_leaves_the_old_file_and_nothing_else(tmp_path):
    code = """
        import sys, time
        from fasttucker.io.atomic import atomic
        with atomic(sys.argv[1]) as draft, atomic(sys.argv[1] + ".png"):
            draft.write_text("half")
            print("writing", flush=True)
            time.sleep(200)
    """
    path = tmp_path / "out.csv"
    path.write_text("old")
    with start(code, path) as writer:
        assert writer.stdout.readline() == "writing\n"
        writer.terminate()
        assert (writer.wait(), writer.stderr.read()) == (-signal.SIGTERM, "")
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


@pytest.mark.parametrize("handler", [signal.SIG_DFL, print])
def test_a_write_leaves_the_sigterm_handler_as_it_was(tmp_path, handler):
    before = signal.signal(signal.SIGTERM, handler)
    with atomic(tmp_path / "out.csv") as draft:
        draft.touch()
    assert signal.signal(signal.SIGTERM, before) == handler


def test_a_replaced_file_keeps_its_permissions_and_links(tmp_path):
    path, link = tmp_path / "private.csv", tmp_path / "link.csv"
    path.write_text("old")
    path.chmod(0o600)
    link.symlink_to(path)
    with atomic(link) as draft:
        draft.write_text("new")
    assert (path.read_text(), path.stat().st_mode & 0o777, link.is_symlink()) == (
        "new",
        0o600,
        True,
    )


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere does not exist"):
        atomic(tmp_path / "nowhere" / "out.csv").__enter__()
