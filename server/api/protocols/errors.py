"""Errors in the shape that each protocol's clients expect."""

from starlette.responses import JSONResponse

from tailrace.server.text.request import ContextOverflow, Json, RequestError

TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


def error_type(error: RequestError) -> str:
    return TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")


def openai_error(error: RequestError) -> Json:
    return {
        "error": {"message": str(error), "type": error_type(error), "param": error.field, "code": error.code}
    }


def anthropic_error(error: RequestError) -> Json:
    message = str(error)
    if isinstance(error, ContextOverflow):  # agents match these words, and compact by the two counts
        count = max(error.prompt_tokens, error.limit + 1)  # a prompt that just fits leaves no room to answer
        message = f"prompt is too long: {count} tokens > {error.limit} maximum"
    return {"type": "error", "error": {"type": error_type(error), "message": message}}


def ollama_error(error: RequestError) -> Json:
    return {"error": str(error)}


def error_response(error: RequestError, path: str) -> JSONResponse:
    shape = anthropic_error if path.startswith("/v1/messages") else openai_error
    if path.startswith("/api/"):
        shape = ollama_error
    return JSONResponse(shape(error), error.status, HEADERS.get(error.status))
