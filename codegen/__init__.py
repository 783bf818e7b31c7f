"""Specs, window arithmetic, schedules and rendering. Imports neither torch nor triton."""
