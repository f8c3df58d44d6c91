"""What the frameworks' integrations share."""
