"""Turns the user's `retry_config` into the settings by which obstore and urllib3 retry their requests."""

from __future__ import annotations

import random
import re
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from email.utils import mktime_tz, parsedate_tz
from typing import Any, NamedTuple, Self, TypeVar

import urllib3

from batchwell.io.remote.client import TRANSIENT_STATUSES, Outage

T = TypeVar("T")


class RetryConfig(NamedTuple):
    """The settings of obstore's `retry_config`, in seconds. They apply to every scheme."""

    max_retries: float = 10
    # The Hugging Face Hub counts requests in windows of five minutes.
    retry_timeout: float = 330.0
    init_backoff: float = 0.1
    max_backoff: float = 15.0
    base: float = 2.0

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> RetryConfig:
        """Check and flatten what the user gave."""
        if not isinstance(given, Mapping):
            raise TypeError("retry_config must be a mapping, such as {'max_retries': 3}.")
        settings = {name: value for name, value in {**given, **given.get("backoff", {})}.items() if name != "backoff"}
        for name, value in settings.items():
            if name not in cls._fields:
                raise ValueError(f"retry_config has no {name!r}. It takes {', '.join(cls._fields)}.")
            settings[name] = number = value.total_seconds() if isinstance(value, timedelta) else value
            if not (isinstance(number, int | float) and number >= 0):
                raise ValueError(f"{name} in retry_config must be a timedelta or a number, and not negative.")
        return cls(**settings)

    def for_obstore(self) -> dict[str, Any]:
        """Return the argument `retry_config` of an obstore store."""
        # obstore draws each pause between the first and `base` times the last, and panics if that range is empty. With
        # a base of 2 the draws hardly grow, and ten retries are spent in three seconds.
        longest = max(timedelta(seconds=self.max_backoff), timedelta(milliseconds=1))
        first = min(max(timedelta(seconds=self.init_backoff), timedelta(milliseconds=1)), longest)
        backoff = {"init_backoff": first, "max_backoff": longest, "base": 4 * max(1, self.base)}
        timeout = timedelta(seconds=self.retry_timeout)
        return {"max_retries": int(self.max_retries), "retry_timeout": timeout, "backoff": backoff}


class Retry(urllib3.Retry):
    """The retries that are left to one request. To urllib3's own it adds a deadline and the header RateLimit."""

    def __init__(self, config: RetryConfig, deadline: float | None = None, **counts: Any) -> None:
        # A certificate that is not trusted is one of urllib3's "other" errors.
        policy = {"total": config.max_retries, "other": 0, "status_forcelist": TRANSIENT_STATUSES}
        super().__init__(**{"raise_on_status": False, **policy, **counts})
        self.config = config
        self._deadline = deadline or time.monotonic() + config.retry_timeout

    def new(self, **counts: Any) -> Self:
        return super().new(config=self.config, deadline=self._deadline, **counts)

    def increment(self, method: Any = None, url: Any = None, response: Any = None, *args: Any, **kwargs: Any) -> Self:
        wait = self.get_retry_after(response) if response else 0.0
        retry = self.new(total=0) if time.monotonic() + wait > self._deadline else self
        return super(Retry, retry).increment(method, url, response, *args, **kwargs)

    def get_backoff_time(self) -> float:
        pause = self.config.init_backoff * self.config.base ** min(len(self.history) - 1, 100)
        # urllib3's own jitter would draw from the training program's global generator.
        return min(pause, self.config.max_backoff) * random.SystemRandom().uniform(0.5, 1)

    def get_retry_after(self, response: urllib3.BaseHTTPResponse) -> float:
        asked = response.headers.get("Retry-After", "")
        if not asked and response.status == 429:
            asked = response.headers.get("RateLimit", "")
        if date := parsedate_tz(asked):
            return max(0.0, mktime_tz(date) - time.time())
        return float(seconds[1]) if (seconds := re.search(r"(?:^|\bt=)([0-9]+)", asked)) else 0.0


class Interrupted(Outage):
    """A fault that may pass, and that no library retries: a body that breaks off, or any such fault under fsspec."""

    # It may say how long to wait.
    response: urllib3.BaseHTTPResponse | None = None


def retrying(request: Callable[[Retry], T], config: RetryConfig) -> T:
    """Call `request`, and again for as long as it is interrupted and has retries left."""
    retry = Retry(config)
    while True:
        try:
            return request(retry)
        except Interrupted as fault:
            try:
                retry = retry.increment(response=fault.response)
            except urllib3.exceptions.MaxRetryError:
                raise Outage(str(fault)) from None
            retry.sleep(fault.response)
