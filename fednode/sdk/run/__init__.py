"""Runs and their steps, and what a program does when it runs again."""
