"""Tables: reading, encoding, the default model and the jobs. A user of the trainer, like a recipe."""
