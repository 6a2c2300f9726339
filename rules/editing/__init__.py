"""The extractor `edit`, which improves the user's typed rules by a few edits to their text."""
