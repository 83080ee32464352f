"""The `nemoserve` command. Each subcommand has a module of its own name, with a function `run`.

`flags.py` declares the flags of them all, and `main.py` picks the module to run.
"""
