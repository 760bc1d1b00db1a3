"""The mark of tests that run programs."""

import os

import pytest

from maxent_grpo.errors import UserError
from maxent_grpo.sandbox.bubblewrap import require_sandbox


def _why_not():
    try:
        require_sandbox()
    except UserError as error:
        if os.environ.get("REQUIRE_SANDBOX"):  # CI installs one, so there a skip would hide a fault
            raise
        return str(error)
    return ""


_REASON = _why_not()
needs_sandbox = pytest.mark.skipif(bool(_REASON), reason=_REASON)
