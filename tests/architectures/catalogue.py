"""Which architectures there are, and each one's class and default settings."""

import inspect

import diffusers
import transformers
from transformers.models.auto import modeling_auto

# A type's main head is the first of these that it has. Failing that, any other serves.
HEADS = (
    "FOR_IMAGE_TEXT_TO_TEXT",
    "FOR_SEQ_TO_SEQ_CAUSAL_LM",
    "FOR_SPEECH_SEQ_2_SEQ",
    "FOR_MASKED_LM",
    "FOR_CAUSAL_LM",
    "FOR_CTC",
    "FOR_OBJECT_DETECTION",
    "",
)


def _transformers_classes():
    first = ["_".join(filter(None, ("MODEL", head, "MAPPING_NAMES"))) for head in HEADS]
    others = [name for name in dir(modeling_auto) if name.startswith("MODEL_")]
    classes = {}
    for table in first + [name for name in others if name.endswith("_MAPPING_NAMES")]:
        for kind, names in getattr(modeling_auto, table, {}).items():
            classes.setdefault(kind, names if isinstance(names, str) else names[0])
    return classes


def _is_diffusers_model(name):
    try:
        value = getattr(diffusers.models, name)
    except RuntimeError:  # it cannot be imported here, which its outcome will say
        return name[0].isupper()
    return isinstance(value, type) and diffusers.ModelMixin in value.__mro__[1:]


class InTransformers:
    library, classes = "transformers", _transformers_classes()

    def __init__(self, name):
        self.name, self.model_class = name, getattr(transformers, self.classes[name])

    def defaults(self):
        self.config = transformers.AutoConfig.for_model(self.name)
        return self.config.to_dict()

    def build(self, settings):
        return self.model_class(type(self.config).from_dict(settings))


class InDiffusers:
    library, classes = "diffusers", list(filter(_is_diffusers_model, dir(diffusers.models)))

    def __init__(self, name):
        self.name, self.model_class = name, getattr(diffusers.models, name)

    def defaults(self):
        fields = inspect.signature(self.model_class).parameters.values()
        return {field.name: field.default for field in fields if field.default is not field.empty}

    def build(self, settings):
        return self.model_class(**settings)


ARCHITECTURES = {
    name: kind for kind in (InTransformers, InDiffusers) for name in sorted(kind.classes)
}
