"""Find the tokenizer that a checkpoint was trained with, and restate it as a Hugging Face `tokenizer.json`.

`discovery` finds its files, and each file format has a module that reads it into a `pipeline.Tokenizer`.
"""
