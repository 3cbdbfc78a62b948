"""Where journals are kept. A backend holds lines and owners, and knows nothing of their meaning."""
