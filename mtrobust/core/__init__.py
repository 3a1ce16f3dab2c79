"""What every other part builds on: tasks, criteria, batches, the grid of ranks and model modes."""
