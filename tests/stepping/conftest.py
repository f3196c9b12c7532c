import pytest

from embtool.storage.scratch import Scratch


@pytest.fixture
def scratch_writes(monkeypatch):
    """The size of each write to scratch."""
    sizes, write = [], Scratch.write

    def noted(self, offset, data):
        sizes.append(len(data))
        write(self, offset, data)

    monkeypatch.setattr(Scratch, "write", noted)
    return sizes
