"""The trusted core: whether a bundle is authentic and complete."""
