"""What one request, or one key, may ask for. docs/serving.md states the same figures."""

BODY_BYTES = 8 << 20
BODY_NODES = 200_000  # objects, arrays and keys
BODY_ITEMS = 1_000_000  # in all of its arrays and objects
CHOICES = 128
SEQUENCES = 2048  # prompts times choices
MESSAGES = 10_000
TOOLS = 512
STOPS = 64
STOP_LENGTH = 256
TOKEN_IDS = 1024  # in logit_bias, and in stop_token_ids
TOP_LOGPROBS = 20
REPLY_TOKENS = 1 << 20  # echoed and generated, over all choices
REPORTED_LOGPROBS = 500_000  # in one reply
GRAMMAR_BYTES = 512 << 10
GRAMMAR_SECONDS = 2  # of CPU time
GRAMMAR_MEMORY = 512 << 20
QUEUED_SEQUENCES = 4096  # per key
UNREAD_TOKENS = 32_768  # per stream
COUNTED_TOKENS = 500_000  # by the routes that only tokenize
