"""Make a job's code and broadcasts available to the workers."""

from __future__ import annotations

import os
import pickle
from functools import partial
from pathlib import Path
from typing import Any

from aiomr.errors import no_scratch
from aiomr.host.coordinator import Coordinator, to_the_end
from aiomr.shipping.broadcasts import Broadcast
from aiomr.shipping.shipper import Packed, ship
from aiomr.worker.protocol import Submission


class CodeSender:
    """Writes one job's code to files in `folder`, which its assignments name."""

    def __init__(self, coordinator: Coordinator, folder: str) -> None:
        self._coordinator, self._folder = coordinator, folder
        self.submission: str | Submission = ""
        self.shipments: list[str] = []
        self.broadcasts: dict[str, str] = {}
        self.classes: set[type] = set()
        self._shipped: set[Any] = set()  # it holds the broadcasts too, whose files last only as long as they do

    async def send(self, submission: Submission, code: Packed) -> None:
        if self._coordinator.backend.in_process:
            self.submission = submission
        else:
            self.submission = await self._write("submission", submission)
            await self._send_along(code)

    async def send_more(self, needs: set[Any]) -> None:
        """Send the classes and functions that only the data refers to."""
        if self._coordinator.backend.in_process:
            self.classes.update(each for each in needs if isinstance(each, type))
        elif new := list(needs - self._shipped):
            self._shipped.update(new)
            parts = [("input's class", each) for each in new if not isinstance(each, Broadcast)]
            is_remote = self._coordinator.settings.backend != "local"
            packed = await self._coordinator.in_thread(partial(ship, new, parts, is_remote=is_remote))
            self.shipments.append(await self._write(f"shipment-{len(self.shipments)}", packed.shipment))
            await self._send_along(packed)

    async def _send_along(self, packed: Packed) -> None:
        """Note what a shipment holds, and make its broadcasts available, with any code that they turn out to need."""
        self.classes |= packed.classes
        self._shipped.update(packed.classes, packed.broadcasts)
        needs = set[Any]()
        for each in packed.broadcasts:
            try:
                self.broadcasts[each.token] = await self._coordinator.share(each)
            except OSError as error:
                raise no_scratch(self._folder, error) from None
            needs.update(each.needs)
        await self.send_more(needs)

    async def _write(self, name: str, content: object) -> str:
        path = os.path.join(self._folder, name)
        try:
            await to_the_end(self._coordinator.in_thread(partial(Path(path).write_bytes, pickle.dumps(content))))
        except OSError as error:
            raise no_scratch(self._folder, error) from None
        return path
