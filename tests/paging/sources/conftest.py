import numpy as np
import pytest

from tests.paging.sources.support import whole_features


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    path = tmp_path_factory.mktemp("features") / "x.npy"
    np.save(path, whole_features())
    return path
