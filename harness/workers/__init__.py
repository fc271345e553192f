"""Where the rollout function runs: in this process, or in supervised ones.

job (supervisor, child) --forks by--> nursery --> keeper (watchdog) --> worker (service, local)
"""
