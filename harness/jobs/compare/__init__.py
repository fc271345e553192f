"""Compares two stored evals task by task, for `harness compare` and the viewer."""
