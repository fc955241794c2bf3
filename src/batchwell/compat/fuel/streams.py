"""A dataset and an iteration scheme, joined into epochs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any


class _Epoch(Iterator[Any]):
    """Pickling one saves its place in the epoch, along with its stream."""

    def __init__(self, data_stream: DataStream, request_iterator: Iterator[Any] | None, as_dict: bool) -> None:
        self.data_stream, self.request_iterator, self.as_dict = data_stream, request_iterator, as_dict

    def __next__(self) -> Any:
        data = self.data_stream.get_data(None if self.request_iterator is None else next(self.request_iterator))
        return dict(zip(self.data_stream.sources, data, strict=True)) if self.as_dict else data


class DataStream:
    """Passes each request of `iteration_scheme` to `dataset`."""

    def __init__(
        self, dataset: Any, iteration_scheme: Any = None, axis_labels: Mapping[str, Sequence[str]] | None = None
    ) -> None:
        self.dataset = dataset
        self.iteration_scheme = iteration_scheme
        self.sources = dataset.sources
        self.produces_examples = iteration_scheme is None or iteration_scheme.requests_examples
        if axis_labels is None and dataset.axis_labels:
            axis_labels = dict(dataset.axis_labels)
        if axis_labels and iteration_scheme is not None and self.produces_examples:
            axis_labels = {name: tuple(a for a in labels if a != "batch") for name, labels in axis_labels.items()}
        self.axis_labels = axis_labels
        self.data_state = dataset.open()
        self._fresh = True

    @classmethod
    def default_stream(cls, dataset: Any, **kwargs: Any) -> Any:
        """A stream over `dataset`, wrapped in its default transformers."""
        return dataset.apply_default_transformers(cls(dataset, **kwargs))

    def get_data(self, request: Any = None) -> Any:
        return self.dataset.get_data(self.data_state, request)

    def get_epoch_iterator(self, as_dict: bool = False) -> Iterator[Any]:
        """One epoch: tuples in the order of `sources`, or dicts."""
        if not self._fresh:
            self.next_epoch()
        self._fresh = False
        scheme = self.iteration_scheme
        return _Epoch(self, None if scheme is None else scheme.get_request_iterator(), as_dict)

    def iterate_epochs(self, as_dict: bool = False) -> Iterator[Iterator[Any]]:
        """An iterator for each epoch, without end."""
        while True:
            yield self.get_epoch_iterator(as_dict=as_dict)

    def next_epoch(self) -> None:
        self.data_state = self.dataset.next_epoch(self.data_state)

    def reset(self) -> None:
        self.data_state = self.dataset.reset(self.data_state)
        self._fresh = True

    def close(self) -> None:
        self.data_state = self.dataset.close(self.data_state)
