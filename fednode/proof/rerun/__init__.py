"""Makes a verified bundle's decisions again, by its own policy or by an auditor's."""
