"""OpenAI's batch files: requests in, results out, one JSON object a line."""
