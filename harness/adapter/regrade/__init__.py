"""Grades a stored episode again, from its samples and the record of `harness.adapter.grading_record`."""
