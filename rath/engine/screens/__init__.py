"""Screens: the methods of middleware that see text before anything keeps or shows it."""
