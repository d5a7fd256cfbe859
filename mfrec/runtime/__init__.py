"""What the host gives us: compiled code, threads, memory and files."""
