"""Read models for the console, the HTTP API and the admin commands. No function here writes to the database."""
