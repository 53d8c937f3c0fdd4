"""Training networks with Lightning: batches, modules and the Trainer."""
