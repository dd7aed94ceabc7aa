"""Plots of a history, drawn without pyplot so that the user's backend and open figures are left alone."""
