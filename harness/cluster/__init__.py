"""Ray. Nothing else imports it, and a run without `[cluster]` never does."""

import os

from harness.config.schema import ClusterConfig


def prepare_environment(cluster: ClusterConfig) -> None:
    """Ray reads these when it is imported."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if cluster.address is None:
        # Despite its name, this holds on Linux too. Ray replaces a loopback address that it is merely given.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
