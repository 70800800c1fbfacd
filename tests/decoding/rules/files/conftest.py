import pytest

from decoding.rules.files.options import ReadOptions
from decoding.rules.files.reader import read_blocklist


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        path = tmp_path / name
        path.unlink(missing_ok=True)  # some file systems flush a file that is overwritten
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_blocklist(path, ReadOptions(**options))

    return read
