"""From tasks to a step's batch: the task source, the scheduler and the manager."""
