"""Tools from Model Context Protocol servers. Importing this package does not load the SDK."""
