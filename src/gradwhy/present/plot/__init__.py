"""Pictures of a history. They bypass pyplot, so the user's backend and open figures are left alone."""
