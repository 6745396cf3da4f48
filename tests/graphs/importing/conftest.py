import itertools

import pytest

from tiga.graphs.importing import import_edges
from tiga.storage.formats.gfg import Store


@pytest.fixture
def imported(tmp_path):
    """Imports a source to a new store, and opens that."""
    paths = (tmp_path / f"{number}.gfg" for number in itertools.count())

    def run(source, **options):
        import_edges(source, path := next(paths), **options)
        return Store(path)

    return run


@pytest.fixture
def saved(tmp_path):
    """Writes text or bytes to a file, exactly."""

    def write(content, name="edges.txt"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
