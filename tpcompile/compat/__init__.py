"""Every private torch API and every patch that the package uses, by subject. Look here first when torch changes."""
