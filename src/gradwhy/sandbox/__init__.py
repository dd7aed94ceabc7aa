"""Keeping a trial of `check` or `fix` from changing anything outside a scratch folder."""
