"""What `compare` scores: engines, Q/DQ models and caches, on the GPU or simulated."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from trtcalib.cache.format import Cache
from trtcalib.data.dataset import Dataset
from trtcalib.errors import EngineError, InputError, TrtcalibError, UnavailableError
from trtcalib.file_io import read_bytes
from trtcalib.graph.model_io import LoadedModel, load_model
from trtcalib.pipeline.engines import build_engine, load_cache_with_model
from trtcalib.pipeline.network_preparation import attach_tensor_ranges
from trtcalib.provenance import Provenance, read_engine_provenance, read_model_provenance
from trtcalib.quantization.implicit import simulate_cache
from trtcalib.quantization.plan import QuantizationPlan
from trtcalib.quantization.simulation import create_simulator
from trtcalib.runtime.runner import Runner
from trtcalib.tensors import FeedDict
from trtcalib.trt.build_config import BuildConfig
from trtcalib.trt.builder_selection import select_builder
from trtcalib.trt.cuda import CudaDevice, find_gpu
from trtcalib.trt.engine_loader import load_runner, read_engine
from trtcalib.trt.optimization_profile import DEFAULT_MAX_BATCH_SIZE
from trtcalib.trt.runner import TrtRunner

log = logging.getLogger(__name__)
ResultT = TypeVar("ResultT")

_ENGINE_SUFFIXES = (".engine", ".plan", ".trt")


@dataclass(frozen=True, eq=False)
class Candidate:
    """A serialized engine, a model, or a cache with its model.

    An engine that comes with its model is simulated if it fails.
    """

    path: Path
    provenance: Provenance
    engine: bytes | None = None
    model: LoadedModel | None = None
    cache: Cache | None = None

    @property
    def kind(self) -> str:
        """`engine`, `cache`, `qdq` or `float`."""
        if self.engine is not None or self.model is None:
            return "engine"
        return "cache" if self.cache else "qdq" if self.model.quantized else "float"

    def simulate(self) -> Runner:
        """Return a runner that simulates the candidate in ONNX Runtime.

        Raises:
            UnavailableError: The candidate is an engine alone.
        """
        if (model := self.model) is None:
            raise UnavailableError(
                f"{self.path}: an engine cannot be simulated. Compare its Q/DQ model or cache."
            )
        if self.cache is None:
            return create_simulator(model.graph.model, str(self.path))
        scales = model.map_to_internal_names(self.cache.valid_scales)
        plan = QuantizationPlan.from_graph(model.graph)
        return create_simulator(simulate_cache(plan, scales), str(self.path))


def load_candidate(path: Path, model: LoadedModel) -> Candidate:
    """Read a candidate for `model`. Its suffix and first bytes determine its kind.

    Raises:
        InputError: The file is invalid, or is a cache of another model.
    """
    head, suffix = read_bytes(path, "candidate", first=8), path.suffix.lower()
    if suffix in _ENGINE_SUFFIXES or head[1:4] == b"trt" or head[3:5] == b"\0{":
        engine = read_engine(path)
        return Candidate(path, read_engine_provenance(path, engine), engine=engine)
    if suffix == ".onnx" or head[:1] == b"\x08":
        candidate_model = load_model(path)
        return Candidate(
            path, read_model_provenance(candidate_model.metadata), model=candidate_model
        )
    model, cache, metadata = load_cache_with_model(path, model)
    return Candidate(path, metadata.origin if metadata else Provenance(), model=model, cache=cache)


@dataclass(frozen=True, kw_only=True)
class CandidateMeasurement:
    """How a candidate ran. The times are for one batch, and exist only for a real engine."""

    simulated: bool = True
    latency_ms: float | None = None
    layer_latencies_ms: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class EngineMeasurements:
    """What ran on the GPU. Without one, only `candidates` is set."""

    candidates: list[CandidateMeasurement]
    device_description: str | None = None
    batch_size: int | None = None
    fp32_latency_ms: float | None = None
    fp16_latency_ms: float | None = None


def evaluate_candidates(
    model: LoadedModel,
    candidates: Sequence[Candidate],
    dataset: Dataset,
    config: BuildConfig | None,
    batch_size: int | None,
    evaluate: Callable[[Runner | None, Sequence[Runner], int | None], ResultT],
) -> tuple[ResultT, EngineMeasurements]:
    """Score the candidates as engines where that works and simulated otherwise, and time them.

    Args:
        model: The FP32 model.
        candidates: What to score.
        dataset: The samples, which determine the engines' profile.
        config: The build options. None simulates even if there is a GPU.
        batch_size: The requested batch size.
        evaluate: Receives the FP32 engine (or None), a runner for each candidate, and the batch
            size. If an engine fails during the call, it is repeated with that one simulated.

    Raises:
        UnavailableError: A candidate is an engine alone, and there is no GPU with TensorRT.
        EngineError: Such a candidate cannot be loaded or run.
    """
    engine_path = next((c.path for c in candidates if c.model is None), None)
    gpu = _find_engine_device(config, engine_path) if config else None
    if config is None or gpu is None:
        result = evaluate(None, [candidate.simulate() for candidate in candidates], batch_size)
        return result, EngineMeasurements(candidates=[CandidateMeasurement() for _ in candidates])
    device, description = gpu
    with ExitStack() as resources:
        slots, reference, fp16_baseline, batch_size = _load_engines(
            model, candidates, dataset, config, batch_size, device, resources
        )
        while True:
            runners = [slot if slot.engine else slot.simulate() for slot in slots]
            with suppress(_EngineFailedError):
                result = evaluate(reference if reference.engine else None, runners, batch_size)
                break
        feed = dataset.read(dataset.get_batch_ranges(batch_size)[0])
        return result, EngineMeasurements(
            device_description=description,
            batch_size=batch_size,
            fp32_latency_ms=reference.measure(feed).latency_ms,
            fp16_latency_ms=fp16_baseline.measure(feed).latency_ms,
            candidates=[slot.measure(feed, per_layer=True) for slot in slots],
        )


def _find_engine_device(
    config: BuildConfig, engine_path: Path | None
) -> tuple[CudaDevice, str] | None:
    """Return the GPU and its description; None if engines cannot run and none has to."""
    try:
        is_required = engine_path or config.device
        if (device := CudaDevice(config.device) if is_required else find_gpu()) is None:
            return None
        return device, f"{device.name}, {select_builder(replace(config, target=None)).library}"
    except UnavailableError as error:
        if engine_path:
            raise UnavailableError(
                f"{engine_path}: an engine runs only on a GPU with TensorRT. {error} "
                "Without one, compare its Q/DQ model or its cache."
            ) from error
        log.warning("Simulating, although there is a GPU. %s", error)
        return None


class _EngineFailedError(Exception):
    """An engine failed in the middle of an evaluation, and its slot has dropped it."""


class _EngineSlot:
    """A candidate's engine, until that fails to build, load or run."""

    is_thread_safe = False

    def __init__(self, candidate: Candidate, consequence: str = "It is simulated") -> None:
        self.label = str(candidate.path)
        self.engine: TrtRunner | None = None
        self._candidate, self._consequence = candidate, consequence
        self._warnings: list[str] = []
        self._simulation: Runner | None = None

    def load(self, create_runner: Callable[[], TrtRunner]) -> None:
        try:
            self.engine = create_runner()
        except (EngineError, InputError) as error:
            self._drop_engine(error)

    def simulate(self) -> Runner:
        self._simulation = self._simulation or self._candidate.simulate()
        return self._simulation

    def run(self, feed: FeedDict) -> FeedDict:
        assert self.engine is not None
        try:
            return self.engine.infer(feed)
        except (EngineError, InputError) as error:
            self._drop_engine(error)
            raise _EngineFailedError from error

    def measure(self, feed: FeedDict, *, per_layer: bool = False) -> CandidateMeasurement:
        if self.engine is None:
            return CandidateMeasurement(warnings=self._warnings)
        measurement = CandidateMeasurement(simulated=False, warnings=self._warnings)
        try:
            measurement = replace(measurement, latency_ms=self.engine.measure_latency_ms(feed))
            layer_latencies_ms = self.engine.measure_layer_latencies_ms(feed) if per_layer else {}
        except (EngineError, InputError) as error:
            self._warn(f"Its timing failed. {error}")
            return measurement
        return replace(measurement, layer_latencies_ms=layer_latencies_ms)

    def close(self) -> None:
        engine, self.engine = self.engine, None
        with suppress(EngineError):  # After an illegal access, every CUDA call fails.
            if engine:
                engine.close()

    def _drop_engine(self, error: TrtcalibError) -> None:
        if self._candidate.model is None:
            raise error
        self.close()
        self._warn(f"{self._consequence}, because its engine failed. {error}")

    def _warn(self, message: str) -> None:
        log.warning("%s: %s", self.label, message)
        self._warnings.append(message)


def _load_engines(
    model: LoadedModel,
    candidates: Sequence[Candidate],
    dataset: Dataset,
    config: BuildConfig,
    batch_size: int | None,
    device: CudaDevice,
    resources: ExitStack,
) -> tuple[list[_EngineSlot], _EngineSlot, _EngineSlot, int]:
    """Return the candidates' slots, those of FP32 and FP16, and the batch size of all of them."""
    shapes = Provenance.from_dataset(model.sha256, dataset, 0, None)
    size = min(batch_size or DEFAULT_MAX_BATCH_SIZE, DEFAULT_MAX_BATCH_SIZE, len(dataset))

    def create_slot(candidate: Candidate, fp16: bool, *consequence: str) -> _EngineSlot:
        def create_runner() -> TrtRunner:
            data = candidate.engine
            if data is None and candidate.model:
                local_config = replace(config, target=None, shapes=(), fp16=fp16)
                engine = build_engine(
                    candidate.model, local_config, shapes, candidate.cache, max_batch_size=size
                )
                if fp16 and candidate.kind == "float" and not engine.allows_fp16:
                    raise EngineError("It builds only in FP32.")
                data = engine.data
            return load_runner(data or b"", str(candidate.path), device, config.plugins)

        slot = _EngineSlot(candidate, *consequence)
        resources.callback(slot.close)
        slot.load(create_runner)
        return slot

    # Existing engines limit the batch size, and latencies are comparable only at equal sizes.
    slots = {c: create_slot(c, config.fp16) for c in candidates if c.engine is not None}
    size = min([size, *(slot.engine.batch_size_range[1] for slot in slots.values() if slot.engine)])
    size = dataset.fixed_batch_size or size
    for candidate in candidates:
        if candidate not in slots:
            slots[candidate] = create_slot(candidate, config.fp16 and candidate.kind != "float")
    float_model = Candidate(model.path, Provenance(), model=attach_tensor_ranges(model, dataset))
    reference = create_slot(float_model, False, "ONNX Runtime computes the FP32 reference")
    fp16_baseline = create_slot(float_model, True, "There is no FP16 latency")
    return [slots[candidate] for candidate in candidates], reference, fp16_baseline, size
