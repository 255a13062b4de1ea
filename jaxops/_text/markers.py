"""The markers that divide a reply. Each may be a special token, another added one, or text."""

import enum
import re

MARKER = re.compile(r"(<[^<>\s]+>|\[[^\[\]\s]+\])")

# In the format "harmony", a reply is messages, each with a header that names its channel.
START, CHANNEL, CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
MESSAGE, END = "<|message|>", "<|end|>"
FUNCTIONS = "functions."  # Before a tool's name, as the recipient of a message.


class Reasoning(enum.Enum):
    """What begins it, and what ends it."""

    HARMONY = f"{CHANNEL}analysis{MESSAGE}", END
    CHANNEL = "<|channel>thought", "<channel|>"
    BRACKETS = "[THINK]", "[/THINK]"
    TAGS = "<think>", "</think>"

    def __init__(self, start: str, end: str) -> None:
        self.start, self.end = start, end

    @classmethod
    def of(cls, template: str) -> "Reasoning":
        shown = (x for x in cls if all(marker in template for marker in MARKER.findall(x.start)))
        return next(shown, cls.TAGS)
