"""From files to an index, from the index to a plan, and from the plan to batches. Numpy only."""
