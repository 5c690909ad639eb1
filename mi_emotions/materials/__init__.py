"""What several experiments work on: stories, their tokens, and triples of good, bad and neutral news."""
