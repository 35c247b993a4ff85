"""Every private torch API, and every patch to torch, by subject. Look here first when torch changes.

A name holds for torch 2.11 to 2.16, unless its comment gives versions. Those that only an optimization needs are read
when it is used, so that their renaming costs nothing else.
"""
