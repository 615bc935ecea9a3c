"""hecompile beside other libraries. Each has a driver, which runs in an environment of its own."""
