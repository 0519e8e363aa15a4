"""Reducers that give one value for each key: the public classes, and the reductions by which the engine runs them."""
