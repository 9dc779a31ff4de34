"""What train_fsdp.py needs besides its training: the model, text, options and checkpoints."""
