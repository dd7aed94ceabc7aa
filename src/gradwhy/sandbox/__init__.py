"""Keeping a trial of `gradwhy check` from changing anything outside a scratch folder."""
