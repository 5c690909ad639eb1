"""What several experiments work on: a study's stories, their tokens, and its triples of good, bad and neutral news."""
