"""Seeds that follow from what they are for, so that every rank and every process finds the same."""

import hashlib


def seed_for(*purpose: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(purpose).encode(), digest_size=7).digest())
