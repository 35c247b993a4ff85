"""Other libraries' training loops. Each imports its library, which is optional."""
