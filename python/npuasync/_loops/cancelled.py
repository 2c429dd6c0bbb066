"""Imported by the core when it first needs this, as asyncio adds to the start of a program."""

import asyncio
import concurrent.futures


class FutureCancelled(asyncio.CancelledError, concurrent.futures.CancelledError):
    """What a cancelled `Future` raises: the error that asyncio and threads each expect."""
