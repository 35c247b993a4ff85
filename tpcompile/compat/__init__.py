"""Every private torch API and every patch that the package uses, by subject. Look here first when torch changes.

A name holds for torch 2.11 to 2.14, unless its comment gives versions.
"""
