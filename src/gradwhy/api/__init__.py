"""What a program calls: `watch`, `load`, `assert_learns`, `explain` and the notebook magic."""
