"""Speed and memory against the peers. Run the modules with `python -m` from the checkout."""
