"""Walks over Python objects: the containers that transforms take, and all the state that code can reach."""
