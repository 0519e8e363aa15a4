"""Decide what runs where, and which attempt counts. Events come in and commands go out: no I/O, clock or asyncio."""
