"""Changing an optimizer's kind while keeping what it has learnt."""
