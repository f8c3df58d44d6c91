"""This peer as a witness of other logs, and the witnesses outside the federation."""
