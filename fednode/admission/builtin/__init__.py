"""The rules that apply with or without a policy."""
