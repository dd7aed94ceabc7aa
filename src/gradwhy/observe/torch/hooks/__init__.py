"""Every place at which gradwhy attaches itself to torch."""
