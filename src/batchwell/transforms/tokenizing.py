"""Defines `Tokenize`, which turns text into token ids by a fast tokenizer of Hugging Face's."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

from batchwell._native.arrays import Array, Values
from batchwell._native.hashing import digest
from batchwell.dataset.field import Field, is_text, summary
from batchwell.errors import RowError, whole_number
from batchwell.transforms.base import BindSite, FieldOp, FieldTransform
from batchwell.transforms.transform import BatchContext


def copy_of_backend(tokenizer: Any) -> Any:
    """Return a new `tokenizers.Tokenizer` like that of a file, of a fast tokenizer or of a `Tokenize`.

    It must be a copy, since each call of transformers' wrapper changes its backend's settings.
    """
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise ImportError("Tokenize needs the package tokenizers. Install it, or Batchwell's 'text' extra.") from error
    if isinstance(tokenizer, str | os.PathLike):
        path = Path(tokenizer).expanduser()
        path = path / "tokenizer.json" if path.is_dir() else path
        try:
            return Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises no narrower kind
            raise ValueError(
                f"{path}: no tokenizer can be read from it: {error}. Pass a tokenizer.json or, for the name of a "
                "model, AutoTokenizer.from_pretrained(name)."
            ) from error
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not isinstance(backend, Tokenizer):
        raise TypeError(
            f"Tokenize takes a fast tokenizer or the path of a tokenizer.json, not {type(tokenizer).__name__}. Call "
            "any other under PerBatch."
        )
    copy = Tokenizer.from_str(backend.to_str())
    copy.encode_special_tokens = backend.encode_special_tokens
    return copy


class _TokenizeOp(FieldOp):
    """Encodes a batch in one call, which releases the GIL."""

    output = Field(np.dtype(np.int32), (None,))
    leaves_input = True

    def __init__(self, backend: Any, special: bool, end: int | None) -> None:
        self._backend = backend
        self._special = special
        self._end = [] if end is None else [end]

    def __call__(self, values: Values, context: BatchContext) -> list[Array]:
        try:
            encodings = self._backend.encode_batch_fast(list(values), add_special_tokens=self._special)
        except (TypeError, UnicodeError):
            for row, text in zip(context.rows.tolist(), values, strict=True):
                if not isinstance(text, str) or text.encode(errors="replace").decode() != text:
                    raise RowError(
                        row,
                        f"{text!r:.60} cannot be tokenised, as it is not valid Unicode text. Mend it, or "
                        "leave it out with filter().",
                    ) from None
            raise
        return [np.array(encoding.ids + self._end, np.int32) for encoding in encodings]


class Tokenize(FieldTransform):
    """Turn text into int32 token ids, of a length that varies. The tokenizer's own truncation and padding are not used.

    Args:
        tokenizer: A fast tokenizer of transformers or tokenizers, or the path of a `tokenizer.json`. It is copied.
        max_length: Cuts longer texts to this many tokens, the tokenizer's special ones included.
        special: Whether to add the tokenizer's own special tokens.
        end: An id to append to each text, after any cut.
    """

    is_costly = True

    def __init__(
        self,
        tokenizer: str | os.PathLike[str] | Any,
        *,
        max_length: int | None = None,
        special: bool = True,
        end: int | None = None,
    ) -> None:
        self._backend = backend = copy_of_backend(tokenizer)
        self.special = bool(special)
        self.end = None if end is None else whole_number("end", end)
        if self.end is not None and self.end >= 2**31:
            raise ValueError(f"end must be an id that int32 holds, not {end}.")
        backend.no_padding()
        backend.no_truncation()
        # The library cuts nothing if its special tokens alone fill the length.
        least = backend.num_special_tokens_to_add(False) + 1 if self.special else 1
        self.max_length = None if max_length is None else whole_number("max_length", max_length, least)
        if self.max_length:
            backend.enable_truncation(self.max_length, direction=getattr(tokenizer, "truncation_side", "right"))
        self.random = bool(getattr(backend.model, "dropout", None))
        # Caches are keyed by this.
        self.tokenizer = digest(backend.to_str(), str(backend.encode_special_tokens))

    @property
    def backend_tokenizer(self) -> Any:
        """The `tokenizers.Tokenizer` that it calls, under the name that transformers has for it."""
        return self._backend

    def __getstate__(self) -> dict[str, Any]:
        # The library's own pickle leaves this setting out.
        return {**vars(self), "_splits_special": self._backend.encode_special_tokens}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state["_backend"].encode_special_tokens = state.pop("_splits_special")
        vars(self).update(state)

    def bind_field(self, site: BindSite) -> FieldOp:
        if not is_text(site.field) or site.field.shape:
            has_classes = site.field.classes is not None
            fix = " Open it as text, with text=." if has_classes else " Make one of it first, with PerSample."
            raise ValueError(f"it needs a text for each row, not {summary(site.field)}.{fix}")
        return _TokenizeOp(self._backend, self.special, self.end)
