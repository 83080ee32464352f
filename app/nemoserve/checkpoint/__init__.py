"""Reading what training left behind: a checkpoint's files, its training config, its weights and its tokenizer.

Nothing here knows about model families, or about what a checkpoint is converted into.
"""
