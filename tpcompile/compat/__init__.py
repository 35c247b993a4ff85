"""Every private torch API, and every patch to torch, by subject. Look here first when torch changes.

A name holds for torch 2.11 to 2.16, unless its comment gives versions. A name that only one feature needs is read when
that feature is used, so that its renaming costs no other.
"""
