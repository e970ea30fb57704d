"""What the actors do, as plain classes that need no Ray."""
