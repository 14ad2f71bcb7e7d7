"""The tests, in the source's tree. Those of the project as a whole are in project/.

Each folder is a package, so that tests/nanoslots is `tests.nanoslots` and does not hide the real one.
"""

import pytest

pytest.register_assert_rewrite("tests.helpers")
