"""Tells receivers of steps that wait and of incidents, by Standard Webhooks."""
