"""Read recipes: files, `extends`, overrides and older keys."""
