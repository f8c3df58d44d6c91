"""One module for each heading of `fednode --help`. A command is listed under its module's.

Every command pays for these modules' imports, so a command imports what it needs as it runs.
"""
