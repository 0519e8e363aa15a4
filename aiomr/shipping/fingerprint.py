"""Sum up code and the values that it uses, in a way that another process repeats if nothing has changed."""

from __future__ import annotations

import hashlib

from aiomr.shipping.shipper import ship


class Fingerprint:
    """Takes `code` as it is now. `digest` may be slow, so it is called later, in a thread."""

    def __init__(self, code: object) -> None:
        self._pickled = ship(code).shipment.pickled

    def digest(self) -> str:
        return hashlib.sha256(self._pickled).hexdigest()
