"""Texts with a teacher's vector for each token, in npz shards."""
