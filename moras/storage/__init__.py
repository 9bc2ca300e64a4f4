"""Atomic files, journals, and the folders that commands leave behind."""
