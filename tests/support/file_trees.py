"""Creating files for tests."""


def write_files(directory, contents_by_name):
    """Write each text or bytes value of `contents_by_name` to its path relative to `directory`."""
    for name, content in contents_by_name.items():
        path = (directory / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
