"""Loading, chat prompts and the hooked wrapper. Only this package knows which family or class it has."""
