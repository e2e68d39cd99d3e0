"""The Lightning callback. Only `private` uses names that Lightning does not publish."""
