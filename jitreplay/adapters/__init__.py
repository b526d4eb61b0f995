"""Other libraries appear only here, and are imported when they are used."""
