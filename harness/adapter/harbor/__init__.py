"""Makes Verifiers' Harbor tasks score what they score under Harbor on Docker."""
