"""What a few related families share: their settings, their rules and their keys of `config.json`."""
