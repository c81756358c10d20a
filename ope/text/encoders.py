"""The text encoders that a user can choose in place of n-grams: a sentence encoder, or a scikit-learn transformer."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ope.arrays import Floats
from ope.errors import InputError, needing, shown
from ope.text.matrix import Sparse, selector
from ope.text.ngrams import NGrams

_PROBE = "git push --force origin main"
_ENCODING = threading.Lock()  # a Hugging Face tokenizer raises an error if two threads use it at once


class _Vectors:
    """What both encoders share. Each turns a text straight into a vector."""

    width: int

    def vectors(self, texts: Sequence[str]) -> Any:
        """Return a dense or a sparse matrix, shape [texts, width]."""
        raise NotImplementedError

    def factors(self, texts: Sequence[str]) -> tuple[Sparse, Sparse, Sparse]:
        """Return the vectors between two identity matrices, so that they have as many factors as `NGrams` gives."""
        from scipy.sparse import csr_array

        before, after = (selector(np.arange(size), size) for size in (len(texts), self.width))
        return before, csr_array(self.vectors(texts), dtype=np.float32), after

    def linear_map(self, coefficients: Floats) -> Callable[[Sequence[str]], Floats]:
        """Return the function from texts to their vectors times `coefficients`, shape [texts, k]."""
        return lambda texts: np.asarray(self.vectors(texts) @ coefficients)


@dataclass(frozen=True)
class SentenceEncoder(_Vectors):
    """A sentence-transformers model. A saved router has its name, and not its weights.

    Attributes:
        name: Its name on the Hugging Face hub, or the absolute path of its folder.
        width: The length of its vectors.
        probe: The start of its vector for a fixed sentence, which shows whether the name still means the same model.
    """

    name: str
    width: int
    probe: tuple[float, ...] = field(repr=False)

    @classmethod
    def load(cls, name: str | PathLike[str]) -> "SentenceEncoder":
        """Load the model. Raises `InputError` if there is none of that name."""
        name = str(Path(name).resolve()) if Path(name).is_dir() else str(name)
        model = _load_model(name)
        vector = _embed(model, [_PROBE])[0]
        encoder = cls(name, len(vector), tuple(vector[:8].astype(float).round(3).tolist()))
        vars(encoder)["_model"] = model
        return encoder

    def __getstate__(self) -> dict[str, object]:
        """A worker loads the model for itself."""
        return {"name": self.name, "width": self.width, "probe": self.probe}

    @cached_property
    def _model(self) -> Any:
        vector = _embed(model := _load_model(self.name), [_PROBE])[0]
        if len(vector) != self.width or np.abs(vector[: len(self.probe)] - self.probe).max() > 0.005:
            raise InputError(
                f"The text encoder {shown(self.name, 200)} is no longer the model that the router was trained with. "
                "Restore that model, or train the router again."
            )
        return model

    def vectors(self, texts: Sequence[str]) -> Floats:
        return _embed(self._model, texts)


def _load_model(name: str) -> Any:
    with needing("text"):
        from sentence_transformers import SentenceTransformer
    try:
        # The name may come from a router's file, so the model may bring neither code nor pickled weights.
        return SentenceTransformer(name, trust_remote_code=False, model_kwargs={"use_safetensors": True})
    except Exception as cause:  # the hub's client, the file system and the model's own files each raise their own
        raise InputError(
            f"The text encoder {shown(name, 200)} cannot be loaded ({shown(cause, 200)}). Give the hub name or the "
            "folder of a sentence-transformers model that has safetensors weights."
        ) from None


def _embed(model: Any, texts: Sequence[str]) -> Floats:
    with _ENCODING:
        return model.encode(list(texts), normalize_embeddings=True, show_progress_bar=False)


@dataclass(frozen=True)
class Transformer(_Vectors):
    """A fitted scikit-learn transformer. Its vectors are divided by `scale`, so that their mean square length is 1."""

    transformer: Any = field(compare=False)
    width: int
    scale: float

    @classmethod
    def fit(cls, transformer: Any, texts: Sequence[str]) -> "Transformer":
        """Fit a copy of the user's transformer. It is given no outcomes, so it cannot leak them."""
        from scipy.sparse import csr_array
        from sklearn.base import clone

        try:
            fitted = clone(transformer)
            vectors = csr_array(fitted.fit_transform(list(texts)), dtype=float)
            if vectors.ndim != 2 or vectors.shape[0] != len(texts) or not np.isfinite(vectors.data).all():
                raise ValueError(f"it gave shape {vectors.shape} for {len(texts)} texts, or values that are not finite")
        except Exception as cause:
            raise InputError(
                f"The text encoder {shown(transformer)} failed ({shown(cause, 200)}). Its fit_transform must take a "
                "list of texts, with no targets, and return a row of numbers for each."
            ) from None
        return cls(fitted, vectors.shape[1], float(np.sqrt(vectors.power(2).sum() / len(texts))) or 1.0)

    def vectors(self, texts: Sequence[str]) -> Any:
        vectors = self.transformer.transform(list(texts))
        return (vectors if hasattr(vectors, "tocsr") else np.asarray(vectors, dtype=float)) / self.scale


TextEncoder = NGrams | SentenceEncoder | Transformer


def resolve_text_encoder(given: Any) -> Any:
    """Check the user's `text_encoder`. Returns None for n-grams, a `SentenceEncoder`, or the unfitted transformer."""
    if isinstance(given, (str, PathLike)):
        return SentenceEncoder.load(given)
    is_transformer = all(hasattr(given, method) for method in ("fit_transform", "transform", "get_params"))
    if given is None or isinstance(given, SentenceEncoder) or (is_transformer and not isinstance(given, type)):
        return given
    raise InputError(
        f"text_encoder is {shown(given)}. Give the hub name or the folder of a sentence encoder, or a scikit-learn "
        "transformer such as TfidfVectorizer()."
    )
