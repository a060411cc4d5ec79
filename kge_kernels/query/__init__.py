"""How an interaction reaches the ops: rows, queries, broadcasting and chunks."""
