"""What one client may ask for. The command imports this without the extras."""

BODY_BYTES = 8 << 20
REPLIES = 128  # To one request: its prompts, times `n`.
MESSAGES = 4096
STOPS, STOP_CHARACTERS = 64, 256
GRAMMAR_CHARACTERS = 64 << 10  # Of a schema, a pattern or a grammar, as JSON.
TOOLS_CHARACTERS = 256 << 10
REQUESTS = 256  # That run or wait at once, by default.
STALL_SECONDS = 60.0  # To send a body, or to take any more of a reply.
