"""The Python state that a traced function can reach: finding it, guarding it, and repeating what a trace did to it."""
