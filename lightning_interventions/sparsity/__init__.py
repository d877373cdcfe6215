"""Masks, scores, patterns and allocation for pruning and regrowth. Nothing here needs a Trainer."""
