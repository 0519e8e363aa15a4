"""Decide what runs where, and which attempt counts. Events come in and instructions go out, with no I/O or clock."""
