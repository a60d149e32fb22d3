"""``static-llm serve``: a server for the clients of OpenAI and of Ollama."""
