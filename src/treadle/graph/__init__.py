"""The one form of a program. It says what is meant, and nothing of how or where it runs."""
