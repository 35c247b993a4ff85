"""Getting weights in and out, with never a whole model on one rank."""
