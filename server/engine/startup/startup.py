"""From a config to a warm model. Every rank does the same, in the same order."""

from collections.abc import Callable

import torch

from tailrace.kernels.interface import PAGE_SIZE
from tailrace.models.checkpoint import Checkpoint
from tailrace.models.decoder import Decoder
from tailrace.models.loader import load_decoder, load_draft
from tailrace.models.packing import weight_bytes
from tailrace.server.engine.inputs import Inputs
from tailrace.server.engine.model import Model
from tailrace.server.engine.processes.ranks import Ranks
from tailrace.server.engine.sampling.sampler import Sampler
from tailrace.server.engine.startup import warm_up
from tailrace.server.engine.startup.backends import backend_name, open_device, open_kernels
from tailrace.server.engine.startup.resources import free_memory
from tailrace.server.messages import EngineConfig, EngineError, Progress, Ready
from tailrace.server.scheduler.costs import StepCosts
from tailrace.server.scheduler.layout import Group, Layout, plan_layout

STEP_TOKENS = {"cpu": 512, "cuda": 8192}
CPU_CACHE_SHARE = 0.5  # of the memory that the weights leave
COPY_SHARE = 0.25  # the most of that memory which an int8 copy for drafts may take
GRAPH_BYTES = 1 << 30  # set aside for CUDA graphs, which are captured after the cache is made


class Startup:
    def __init__(
        self,
        config: EngineConfig,
        ranks: Ranks,
        progress: Callable[[Progress], object] | None = None,
        pipelined: bool | None = None,
    ):
        report = progress or (lambda _: None)
        self.config = config
        report(Progress("Loading weights", 0.0))
        self.checkpoint = Checkpoint(config.model, config.load_format == "dummy", config.hf_overrides)
        self.device = open_device(config, ranks.rank)
        self.on_gpu = self.device.type == "cuda"
        self.pipelined = self.on_gpu if pipelined is None else pipelined
        self.kernels = open_kernels(config, self.device, self.checkpoint.dtype)
        self.step_tokens = config.max_num_batched_tokens or STEP_TOKENS[self.device.type]
        self.max_sequences = min(config.max_num_seqs, self.step_tokens)
        self.decoder = self._load(ranks, report)
        self.groups = [Group(PAGE_SIZE, **group._asdict()) for group in self.decoder.cache_groups]

        # A recurrent state cannot go back to before a rejected draft.
        self.speculates = config.speculation != "off" and not any(group.recurrent for group in self.groups)
        self.copy_bytes = self._copy_bytes()
        # A GPU compiles and captures the copy during warm-up. On a CPU the engine builds it once ready.
        copy = self.load_copy() if self.on_gpu and self.copy_bytes else None
        self.kernels.finish_loading()

        report(Progress("Compiling and warming up", 0.0))
        budget = ranks.least(self._cache_bytes(), self.device)
        explicit = config.max_model_len is not None
        self.layout = plan_layout(
            self.groups, budget, self.length, explicit, self.max_sequences, self.step_tokens
        )
        self.caches = self.decoder.new_caches([pages + 1 for pages in self.layout.pages])
        self.inputs = Inputs(self.layout, self.device, self.pipelined)
        self.model = self.prepare(self.decoder, self.step_tokens)
        self.copy = copy and self.prepare(copy, longest_query=1)
        self.sampler = self._sampler(self.model)
        self.costs = StepCosts(warm_up.context_per_row(self.decoder))
        if self.on_gpu or self.kernels.replays_any_rows:  # the others compile nothing, and are slow
            warm_up.calibrate(self.model, self.layout, self.costs)
            warm_up.rehearse_sampling(self.model, self.sampler, rows=1)
            if self.copy_bytes and not copy:
                warm_up.rehearse_int8(self.kernels)
        report(Progress("Compiling and warming up", 1.0))

    def ready(self) -> Ready:
        config, kernels = self.config, self.kernels
        place = torch.cuda.get_device_name(self.device) if self.on_gpu else "CPU"
        ranks = f" x{config.tensor_parallel_size}" if config.tensor_parallel_size > 1 else ""
        precision = config.quantization or str(kernels.dtype).removeprefix("torch.")
        description = f"{place}{ranks}, {backend_name(config)} kernels, {precision}"
        vocab_size = self.checkpoint.spec.vocab_size
        return Ready(self.layout.max_model_len, vocab_size, PAGE_SIZE, max(self.layout.pages), description)

    def load_copy(self) -> Decoder:
        return load_draft(self.checkpoint, self.decoder)

    def prepare(self, decoder: Decoder, longest_query: int) -> Model:
        model = Model(decoder, self.caches, self.inputs)
        if self.on_gpu:
            warm_up.rehearse_every_size(model, self.layout)
        if self.pipelined and not self.config.enforce_eager:
            model.record_buckets(longest_query)
        elif self.kernels.replays_any_rows and not self.config.enforce_eager:
            model.record_whole()
        return model

    def rehearse_without_cache(self) -> None:
        """Takes as much memory as any step will."""
        pages = [1] * len(self.groups)
        layout = Layout(self.groups, pages, self.length, self.max_sequences, self.step_tokens)
        model = Model(
            self.decoder, self.decoder.new_caches(pages), Inputs(layout, self.device, self.pipelined)
        )
        warm_up.rehearse_every_size(model, layout)
        warm_up.rehearse_sampling(model, self._sampler(model), model.logit_rows)

    def _load(self, ranks: Ranks, report: Callable[[Progress], object]) -> Decoder:
        config, positions = self.config, self.checkpoint.spec.max_positions
        self.length = config.max_model_len or positions
        if self.length > positions:
            raise EngineError(
                f"--max-model-len is {self.length:,}, but the model has {positions:,} positions."
            )
        free = self._free_bytes()  # before any rank loads: they wait for each other to join
        decoder = load_decoder(
            self.checkpoint,
            self.kernels,
            self.length,
            config.quantization,
            lambda fraction: report(Progress("Loading weights", fraction)),
            ranks.join(self.device),
            free,
        )
        if backend_name(config) == "triton":
            from tailrace.server.engine.startup.self_check import check_kernels

            check_kernels(self.kernels, decoder, config.quantization)
        return decoder

    def _free_bytes(self) -> int:
        if not self.on_gpu:
            return free_memory() // self.config.tensor_parallel_size
        free, total = torch.cuda.mem_get_info(self.device)
        return int(free - (1 - self.config.gpu_memory_utilization) * total)

    def _copy_bytes(self) -> int:
        """What the int8 copy will take, or 0 if there is to be none."""
        config = self.config
        wanted = config.speculation == "auto" and not config.quantization and config.tensor_parallel_size == 1
        size = weight_bytes(self.decoder.spec, self.kernels.dtype, "int8")
        room = self._free_bytes() - (config.kv_cache_memory_bytes or 0)
        return size if self.speculates and wanted and size <= COPY_SHARE * room else 0

    def _cache_bytes(self) -> int:
        if (given := self.config.kv_cache_memory_bytes) is not None:
            if given > (free := self._free_bytes()):
                raise EngineError(f"--kv-cache-memory-bytes is {given:,}, but only {free:,} are free.")
            return given
        if not self.on_gpu:
            return int((self._free_bytes() - self.copy_bytes) * CPU_CACHE_SHARE)
        # What the largest step needs stays with torch's allocator, and so no longer counts as free.
        torch.cuda.empty_cache()
        self.rehearse_without_cache()
        return self._free_bytes() - GRAPH_BYTES * (not self.config.enforce_eager)

    def _sampler(self, model: Model) -> Sampler:
        return Sampler(self.kernels, self.checkpoint.spec.vocab_size, model.logit_rows, self.pipelined)
