"""Receives what vLLM reports after each step: to keep it for `stats`, and to pass it on to Ray's metrics."""

import asyncio
import random
from collections import Counter

from vllm.v1.metrics.loggers import StatLoggerBase
from vllm.v1.metrics.ray_wrappers import (
    RayCounterWrapper,
    RayGaugeWrapper,
    RayHistogramWrapper,
    RayPrometheusStatLogger,
)
from vllm.v1.metrics.stats import SchedulerStats

from nemoserve.protocol.calls import EngineStats

_FLUSH_INTERVAL_S = 1
_SAMPLED_SHARE = 1 / 32

# What has been recorded since the last flush.
_pending_gauge_values: dict[RayGaugeWrapper, float] = {}
_pending_counter_increases: Counter[RayCounterWrapper] = Counter()


class LastStep(StatLoggerBase):
    """Remembers the scheduler's statistics from the engine's latest step."""

    def __init__(self) -> None:
        self.stats = EngineStats()

    def record(self, scheduler_stats: SchedulerStats | None, *_: object, **__: object) -> None:
        if scheduler_stats:
            self.stats = EngineStats(
                scheduler_stats.num_running_reqs, scheduler_stats.num_waiting_reqs, scheduler_stats.kv_cache_usage
            )

    def log_engine_initialized(self) -> None:
        pass


class _BufferedGauge(RayGaugeWrapper):
    def set(self, value: float) -> None:
        _pending_gauge_values[self] = value


class _BufferedCounter(RayCounterWrapper):
    def inc(self, value: int = 1) -> None:
        if value:
            _pending_counter_increases[self] += value


class _SampledHistogram:
    def __init__(self, histogram: RayHistogramWrapper) -> None:
        self._histogram = histogram

    def observe(self, value: float) -> None:
        if random.random() < _SAMPLED_SHARE:
            self._histogram.observe(value)


class RayMetrics(RayPrometheusStatLogger):
    """vLLM's metrics for Ray, made cheap: gauges and counters are buffered, and the busiest histograms are sampled.

    vLLM records a dozen values a step and one a token, and Ray takes many times as long over each as Prometheus does.
    """

    _gauge_cls = _BufferedGauge
    _counter_cls = _BufferedCounter

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._flush_timer: asyncio.TimerHandle | None = None
        # Its labels list the adapters in a batch, so clients could make series without end.
        self.gauge_lora_info = None
        for histograms in (self.histogram_inter_token_latency, self.histogram_iteration_tokens):
            for engine_index in histograms:
                histograms[engine_index] = _SampledHistogram(histograms[engine_index])

    def record(self, *args: object, **kwargs: object) -> None:
        super().record(*args, **kwargs)
        if self._flush_timer is None:
            self._flush_timer = asyncio.get_running_loop().call_later(_FLUSH_INTERVAL_S, self._flush)

    def _flush(self) -> None:
        self._flush_timer = None
        for gauge, value in _pending_gauge_values.items():
            RayGaugeWrapper.set(gauge, value)
        for counter, increase in _pending_counter_increases.items():
            RayCounterWrapper.inc(counter, increase)
        _pending_gauge_values.clear()
        _pending_counter_increases.clear()
