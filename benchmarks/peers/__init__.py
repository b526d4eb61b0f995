"""Other libraries, each set up for the same work as jitreplay and imported only when it is made."""
