"""What an experiment is, the study that configures it, its result and record, and the runner that keeps them."""
