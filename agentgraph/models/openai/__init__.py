"""The providers that speak OpenAI's two APIs."""
