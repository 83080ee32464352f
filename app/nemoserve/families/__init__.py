"""One module for each model family, with the settings that it takes, its `config.json` and its tensor table.

`family.py` says what a family consists of, and `registry.py` lists them and chooses one for a checkpoint.
"""
