"""Holding: the rating record, ids, splits, and the blocks that training visits."""
