"""Names a bug by what is wrong, so that it gets the same name in any model.

A fingerprint begins with the bug's family, and ends with what tells two bugs of one family apart. Stored baselines hold
these, so a change to what goes in needs a new FINGERPRINT_VERSION.
"""

import hashlib
import json
from collections.abc import Sequence

FINGERPRINT_VERSION = 3
_LENGTH, _FAMILY_LENGTH = 16, 10


def fingerprint_from(family: Sequence[object], details: Sequence[object]) -> str:
    return family_of(_hashed(family)) + _hashed(details)[_FAMILY_LENGTH:]


def family_of(fingerprint: str) -> str:
    """The first digits, which are the same in every version."""
    return fingerprint[:_FAMILY_LENGTH]


def _hashed(parts: Sequence[object]) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:_LENGTH]
