"""What outlasts the master: its records and shipped files, in a folder or in PostgreSQL."""
