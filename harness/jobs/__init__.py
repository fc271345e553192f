"""`harness train`, `eval` and `check`, over one set-up."""
