"""What is done with a finished result: reading, colouring and generating. The command line only calls these."""
