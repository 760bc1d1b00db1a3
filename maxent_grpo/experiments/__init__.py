"""Start runs from recipes, one at a time or as a comparison."""
