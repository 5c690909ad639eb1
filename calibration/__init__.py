"""`make calibrate`: run every verdict on worlds whose truth was planted, and count its errors."""
