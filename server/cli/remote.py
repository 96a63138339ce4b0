"""A chat with any OpenAI-compatible server."""

import json
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.error import HTTPError

from tailrace.server.text.request import Json, RequestError


def reported_error(body: bytes) -> RequestError:
    try:
        error = json.loads(body)["error"]
        return RequestError(error["message"], code=error.get("code"))
    except (ValueError, LookupError, TypeError):  # a proxy's page, say
        return RequestError(f"The server answered: {body[:200].decode(errors='replace')}")


class RemoteModel:
    def __init__(self, url: str, name: str, api_key: str | None):
        self._url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1") + "/v1/"
        self._api_key = api_key
        with self._open("models") as response:
            self.name = name or json.load(response)["data"][0]["id"]

    def stream(self, messages: list[Json], **options: Any) -> Iterator[str]:
        given = {name: value for name, value in options.items() if value is not None}
        body = {"model": self.name, "messages": messages, "stream": True} | given
        with self._open("chat/completions", json.dumps(body).encode()) as response:
            for data in (line[5:].strip() for line in response if line.startswith(b"data:")):
                if data == b"[DONE]":
                    return
                if "error" in (chunk := json.loads(data)):
                    raise reported_error(data)
                yield from (choice["delta"].get("content") or "" for choice in chunk["choices"])
        raise RequestError("The reply broke off.")

    @contextmanager
    def _open(self, route: str, body: bytes | None = None) -> Iterator[HTTPResponse]:
        try:
            request = urllib.request.Request(self._url + route, body, {"Content-Type": "application/json"})
            if self._api_key:
                request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
            with urllib.request.urlopen(request) as response:
                yield response
        except RequestError:
            raise
        except HTTPError as error:
            raise reported_error(error.read() or str(error).encode()) from error
        except (OSError, HTTPException, ValueError, LookupError) as error:
            cause = getattr(error, "reason", error)
            raise RequestError(f"Cannot get an answer from {self._url}{route}: {cause}") from error
