"""LoRA adapters: reading NeMo's and PEFT's, checking them against their base model, and converting them.

The catalog that follows a served model's adapters as their files come and go is here too.
"""
