"""What vLLM reports after each step: kept for `stats`, and passed on to Ray's metrics."""

import asyncio
import random
from collections import Counter
from typing import Any

from vllm.v1.metrics.loggers import StatLoggerBase
from vllm.v1.metrics.ray_wrappers import RayCounterWrapper, RayGaugeWrapper, RayPrometheusStatLogger

from nemoserve.protocol.calls import EngineStats

_FLUSH_S = 1
_SAMPLED_SHARE = 1 / 32
_levels: dict[RayGaugeWrapper, float] = {}
_increases: Counter[RayCounterWrapper] = Counter()


class LastStep(StatLoggerBase):
    def __init__(self) -> None:
        self.stats = EngineStats()

    def record(self, scheduler_stats: Any, *_: Any, **__: Any) -> None:
        if step := scheduler_stats:
            self.stats = EngineStats(step.num_running_reqs, step.num_waiting_reqs, step.kv_cache_usage)

    def log_engine_initialized(self) -> None:
        pass


class _HeldGauge(RayGaugeWrapper):
    def set(self, value: float) -> None:
        _levels[self] = value


class _HeldCounter(RayCounterWrapper):
    def inc(self, value: Any = 1) -> None:
        if value:
            _increases[self] += value


class _Sampled:
    def __init__(self, histogram: Any) -> None:
        self._histogram = histogram

    def observe(self, value: float) -> None:
        if random.random() < _SAMPLED_SHARE:
            self._histogram.observe(value)


class RayMetrics(RayPrometheusStatLogger):
    """vLLM records a dozen values a step and one a token, and Ray takes many times as long over each as Prometheus."""

    _gauge_cls, _counter_cls = _HeldGauge, _HeldCounter

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._timer: asyncio.TimerHandle | None = None
        # Its labels list the adapters in a batch, so clients could make series without end.
        self.gauge_lora_info = None
        for by_engine in (self.histogram_inter_token_latency, self.histogram_iteration_tokens):
            by_engine.update({engine: _Sampled(histogram) for engine, histogram in by_engine.items()})

    def record(self, *arguments: Any, **options: Any) -> None:
        super().record(*arguments, **options)
        self._timer = self._timer or asyncio.get_running_loop().call_later(_FLUSH_S, self._flush)

    def _flush(self) -> None:
        self._timer = None
        for gauge, value in _levels.items():
            RayGaugeWrapper.set(gauge, value)
        for counter, value in _increases.items():
            RayCounterWrapper.inc(counter, value)
        _levels.clear()
        _increases.clear()
