"""The fixed limits. docs/serving.md states them."""

BODY_BYTES = 32 << 20
BODY_VALUES = 100_000  # the longest reference has 25,840 codes
BODY_SECONDS = 120
ARRIVING_BYTES = (
    8 * BODY_BYTES
)  # for all the bodies that are on their way in, and the voices that are being stored
REFERENCES = 16
TRANSCRIPT_CHARACTERS = 8192
FRAMES = 2048  # for each chunk of text

BACKLOG_FRAMES = 64  # of audio, decoded ahead of a reader
LATE_READERS = 64  # responses that hold no slot, and are still being read
STALL_SECONDS = 120
