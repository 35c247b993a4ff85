"""The graph that passes work on: its nodes' typed facts, how to add nodes, and the verifier."""
