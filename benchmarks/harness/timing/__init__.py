"""Inputs, measurements and reports of the speed benchmark."""
