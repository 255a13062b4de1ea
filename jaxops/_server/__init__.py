"""OpenAI's protocol in, engine calls, protocol out."""
