"""A change to what the samples give must be deliberate: `make pins` records the new hashes.

If an `output` hash or a verdict changes, raise `__version__` too, as --update trusts it.
"""

import json

import pytest
from pins import HASHES, SOURCES, hashes_for


@pytest.mark.parametrize("name", SOURCES)
def test_the_samples_give_what_they_gave(name):
    recorded = json.loads(HASHES.read_text())
    assert hashes_for(name) == {
        command: hashes for command, hashes in recorded.items() if command.split()[1] == name
    }
