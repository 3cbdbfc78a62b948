"""Gemini, on the generateContent API."""
