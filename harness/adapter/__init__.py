"""Plays Verifiers episodes against an engine, and keeps their exact tokens."""
