"""What judging a log again carries from node to node, beyond which node is current."""
