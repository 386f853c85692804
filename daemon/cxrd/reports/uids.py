"""UID generation under the UUID root 2.25 (PS3.5 B.2)."""

import uuid

_NAMESPACE = uuid.UUID("0b9d3f52-7c1e-4a68-9d47-5e2c8a61f3b0")


def generate_uid() -> str:
    return f"2.25.{uuid.uuid4().int}"


def derive_uid(*names: str) -> str:
    """Return a UID that depends only on `names`, so that it is the same on every machine and in every release."""
    return f"2.25.{uuid.uuid5(_NAMESPACE, ascii(names)).int}"
