"""A router's text scores as JSON. Nothing is pickled: a scikit-learn transformer is stored by skops."""

import base64
from dataclasses import asdict
from typing import Any

from pydantic import TypeAdapter

from ope.errors import PolicyError, listed, shown
from ope.text.columns import WideField
from ope.text.encoders import SentenceEncoder, TextEncoder, Transformer
from ope.text.ngrams import NGrams
from policies.routers.text_scores import TextScores

_CANNOT_SAVE = (
    "Build it from scikit-learn's own classes, or use the default encoder, or use the router without saving it."
)


def text_to_json(text: TextScores) -> dict[str, Any]:
    """Return all but the fitted transformers, whose bytes differ from one dump to the next and so are not hashed."""
    fields = [{"name": each.name, "values": each.values, **_encoder_to_json(each.encoder)} for each in text.fields]
    scaling = {"names": text.names, "centres": text.centres, "spreads": text.spreads, "never_empty": text.never_empty}
    return scaling | {"fields": fields, "coefficients": base64.b64encode(text.coefficients).decode()}


def _encoder_to_json(encoder: TextEncoder) -> dict[str, Any]:
    if isinstance(encoder, Transformer):
        return {"transformer": {"width": encoder.width, "scale": encoder.scale}}
    return {"ngrams": encoder.__getstate__()} if isinstance(encoder, NGrams) else {"sentences": asdict(encoder)}


def transformers_to_json(text: TextScores | None) -> dict[str, str]:
    """Return each field's fitted transformer in base 64. Raises `PolicyError` for one that could not be loaded."""
    fields = text.fields if text else ()
    return {each.name: _dump(each.encoder.transformer) for each in fields if isinstance(each.encoder, Transformer)}


def _dump(transformer: Any) -> str:
    from zipfile import ZIP_DEFLATED

    import skops.io

    try:
        dumped = skops.io.dumps(transformer, compression=ZIP_DEFLATED)
    except Exception as cause:  # skops raises several kinds, and so may the transformer's own __getstate__
        raise PolicyError(f"The text encoder cannot be saved ({shown(cause, 200)}). {_CANNOT_SAVE}") from None
    if untrusted := skops.io.get_untrusted_types(data=dumped):
        raise PolicyError(
            f"The text encoder cannot be saved, because loading it would run {listed(untrusted)}. {_CANNOT_SAVE}"
        )
    return base64.b64encode(dumped).decode()


def text_from_json(stored: dict[str, Any], transformers: dict[str, str]) -> TextScores:
    """Read what the two functions above wrote."""
    fields = tuple(
        WideField(each["name"], tuple(each["values"]), _encoder_from_json(each, transformers))
        for each in stored["fields"]
    )
    centres, spreads = (tuple(map(float, stored[key])) for key in ("centres", "spreads"))
    return TextScores(
        tuple(stored["names"]),
        fields,
        base64.b64decode(stored["coefficients"]),
        centres,
        spreads,
        tuple(stored["never_empty"]),
    )


def _encoder_from_json(stored: dict[str, Any], transformers: dict[str, str]) -> TextEncoder:
    if "ngrams" in stored:
        return TypeAdapter(NGrams).validate_python(stored["ngrams"])
    if "sentences" in stored:
        encoder = TypeAdapter(SentenceEncoder).validate_python(stored["sentences"])
        encoder.vectors([""])  # so that a missing model is reported now, and not at the first live call
        return encoder
    import skops.io

    dumped = base64.b64decode(transformers[stored["name"]])
    try:
        transformer = skops.io.loads(dumped)  # it builds only the types that skops itself trusts
    except Exception as cause:
        raise ValueError(f"its text encoder cannot be loaded: {cause}") from None
    return Transformer(transformer, **stored["transformer"])
