"""What differs by model family: files, loading, chat templates, logits and tensor names."""
