"""Where the rollout function runs: in this process, or in supervised ones."""
