"""The drawing of a graph, and the HTML page around it that `fednode report` writes."""
