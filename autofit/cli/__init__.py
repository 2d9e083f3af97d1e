"""The commands: each parses, calls and prints. Work is imported only once it is asked for, so --help is instant.

May import every package.
"""
