"""From a request's text to the engine's tokens and back, with no protocol and no input or output."""
