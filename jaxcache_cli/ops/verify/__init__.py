"""`verify`: checks entries for damage."""
