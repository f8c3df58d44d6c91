"""What `fednode serve` answers on its web port: the JSON API and the console."""
