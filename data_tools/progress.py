"""Progress of a long step: a bar on a terminal, and now and then a plain line in a log."""

from __future__ import annotations

import sys
import time
from typing import Any

from tqdm import tqdm

SECONDS_BETWEEN_LINES = 10


class Progress:
    def __init__(self, step: str, total: int, unit: str = " rows", done: int = 0) -> None:
        self._step, self._total, self._last_line = step, total, time.monotonic()
        self._bar = None
        self.done = done
        if sys.stderr.isatty():
            self._bar = tqdm(desc=step, total=total, initial=done, unit=unit, unit_scale=True, leave=False)
        else:
            print(f"{step}...", file=sys.stderr, flush=True)

    def advance(self, amount: int) -> None:
        self.done += amount
        if self._bar is not None:
            self._bar.update(amount)
        elif time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            print(f"{self._step}: {self.done / max(self._total, 1):.0%}", file=sys.stderr, flush=True)

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exception: Any) -> None:
        if self._bar is not None:
            self._bar.close()
