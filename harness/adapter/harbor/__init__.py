"""Makes Verifiers' Harbor tasks follow the rules of Harbor itself."""
