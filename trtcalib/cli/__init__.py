"""The command line: it parses and prints. Heavy modules are imported inside the commands."""
