"""`gradwhy fix` on every case that has a stored patch, live."""

import pytest
from patches import proved_patch
from paths import CASES, PATCH

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("stored", sorted(CASES.glob(f"*/*/{PATCH}")), ids=lambda path: path.parent.name)
def test_the_patch_is_proved(stored):
    assert proved_patch(stored.parent) == stored.read_text()
