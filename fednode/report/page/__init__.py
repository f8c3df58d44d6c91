"""The HTML page that `fednode report` writes."""
