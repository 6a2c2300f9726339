"""Overlapping atomic writes to one file from one process, as by two threads."""

from turnlink.common.storage import open_atomic_writer, write_text


def test_last_of_two_overlapping_writes_replaces_the_file(tmp_path):
    path = tmp_path / "result.json"
    with open_atomic_writer(path) as file:
        file.write(b"last")
        write_text(path, "the first to finish")
    assert path.read_text() == "last"
    assert list(tmp_path.iterdir()) == [path]
