"""What is learned from a group: credit, the loss, and the per-token streams that it reads. It imports no torch."""
