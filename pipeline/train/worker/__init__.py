"""What each training process does. Only `entry` knows Ray."""
