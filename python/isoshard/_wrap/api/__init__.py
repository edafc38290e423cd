"""The functions and methods that wrap a model, and those that set a wrapped one up."""
