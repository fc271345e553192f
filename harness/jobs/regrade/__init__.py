"""`harness regrade`: stored rollouts get today's rewards, in a new run folder."""
