"""Sampling: the embedded engine and SGLang, behind one protocol."""
