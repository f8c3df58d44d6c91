"""Rules in restricted Datalog."""
