"""Ollama's /api/tags, /api/ps and /api/show. None of them starts an engine."""

import asyncio
import hashlib
from pathlib import Path

from tailrace.models.formats.gguf.settings import as_folder  # noqa: TID251
from tailrace.server.api.protocols.ollama.reply import timestamp
from tailrace.server.messages import EngineConfig, Ready
from tailrace.server.service.loading import load_frontend
from tailrace.server.service.registry import ServedModel
from tailrace.server.text.frontend import Frontend
from tailrace.server.text.infill import Infill
from tailrace.server.text.request import Fields, Json
from tailrace.server.text.tokenizer import read_settings

VERSION = "0.12.11"  # the release of Ollama whose API this is; clients turn features on by it
TAG = ":latest"
NEVER = 32503680000  # the year 3000


class ShowBody(Fields):
    model: str = ""
    name: str = ""  # the older field; Ollama's command sends it beside an empty `model`


def tagged(name: str) -> str:
    return name if ":" in name else name + TAG


def read_files(config: EngineConfig) -> Json:
    path = Path(config.model)
    with as_folder(path, tokenizer=False) as folder:
        settings = read_settings(folder / "config.json")
    files = [file.stat() for file in ([path] if path.is_file() else sorted(path.glob("*.safetensors")))]
    family = settings.get("model_type", "")
    stored = "" if path.is_file() else settings.get("dtype") or settings.get("torch_dtype") or ""
    details = {
        "parent_model": "",
        "format": "gguf" if path.is_file() else "safetensors",
        "family": family,
        "families": [family],
        "parameter_size": "",
        "quantization_level": config.quantization or stored,
    }
    return {
        "modified_at": timestamp(max((file.st_mtime for file in files), default=path.stat().st_mtime)),
        "size": sum(file.st_size for file in files),
        "digest": hashlib.sha256(
            repr((config.model, [file.st_mtime for file in files])).encode()
        ).hexdigest(),
        "details": details,
    }


def text_capabilities(frontend: Frontend) -> list[str]:
    template = frontend.template
    found = {
        "tools": template,  # a model that was not trained for them is taught
        "thinking": template and template.markup.thinks,
        "insert": Infill.find(frontend.tokenizer),
    }
    return [name for name, present in found.items() if present]


class Description:
    """One model. What takes reading its files is read once, off the event loop."""

    def __init__(self, model: ServedModel):
        self.model = model
        self._files: Json | None = None
        self._capabilities: list[str] | None = None
        self._reading = asyncio.Lock()

    async def listing(self, name: str) -> Json:
        async with self._reading:
            self._files = self._files or await asyncio.to_thread(read_files, self.model.config)
        return {"name": tagged(name), "model": tagged(name)} | self._files

    async def process(self) -> Json:
        model, listing = self.model, await self.listing(self.model.names[0])
        size, ready = model.memory_bytes or listing["size"], model.metrics.ready
        return listing | {
            "size": size,
            "size_vram": size if ready and not ready.description.startswith("CPU") else 0,
            "expires_at": timestamp(min(model.expires_at or NEVER, NEVER)),
            "context_length": model.max_model_len,
        }

    async def show(self, name: str) -> Json:
        listing, context = await self.listing(name), self.model.max_model_len
        async with self._reading:
            if self._capabilities is None:
                self._capabilities = await self._read_capabilities()
        family = listing["details"]["family"]
        return {
            "modified_at": listing["modified_at"],
            "details": listing["details"],
            "capabilities": self._capabilities,
            "modelfile": "",
            "parameters": f"num_ctx {context}",
            # Clients search it for Go's variables, which the real template, in Jinja, does not have.
            "template": "{{ .Prompt }}" + "{{ .Suffix }}" * ("insert" in self._capabilities),
            "model_info": {
                "general.architecture": family,
                "general.basename": name.removesuffix(TAG),
                f"{family}.context_length": context,
            },
        }

    async def _read_capabilities(self) -> list[str]:
        model = self.model
        if model.task != "generate":
            return ["embedding"] if model.task == "embed" else []
        if model.state == "ready":
            async with model.lease() as service:
                frontend = service.frontend
        else:
            no_engine = Ready(0, 0, 0, 0, "")
            frontend, _ = await asyncio.to_thread(
                load_frontend, model.config, model.text_settings, lambda: no_engine
            )
        return ["completion", *text_capabilities(frontend)]
