"""The work behind the commands that do more than show something."""
