"""What the user asked for: a recipe and flags, checked. No code of ours changes it afterwards."""
