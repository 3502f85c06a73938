"""Stable identities and seeds, derived from content."""

import hashlib
import json


def digest(*content: object) -> str:
    """16 hex digits that identify JSON-like content."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def derive_seed(*content: object) -> int:
    """A 32-bit seed, the widest that every generator in use takes whole."""
    return int(digest(*content)[:8], 16)
