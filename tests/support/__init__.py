"""What tests in several folders share: reference checkpoints, stand-ins, and ways to run the service."""
