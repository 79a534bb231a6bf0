"""What a header says of its language model: the keys of its architecture, and the tensors of each layer."""

import re
from collections import Counter, defaultdict
from typing import Any

import gguf
from gguf import MODEL_TENSOR, TENSOR_NAMES, Keys

from runcast.base.errors import RuncastError
from runcast.sources.gguf.header import Header
from runcast.trace.stored_weights import StoredTensor

_IN_LAYER = re.compile(r"blk\.(\d{1,9})\.(.+)")
# Ollama's own files keep the encoders of images and sound, and their projector, beside the language model.
_ENCODER_PREFIXES = ("v.", "a.", "mm.")
_NOT_MODELS = {
    gguf.GGUFType.ADAPTER: "a LoRA adapter. Give the GGUF of the model that it adapts",
    gguf.GGUFType.MMPROJ: "an mmproj file, which holds only an encoder of images or sound. Give the language model",
    gguf.GGUFType.IMATRIX: "an importance matrix. Give the GGUF of its model",
}


def layer_of(tensor: StoredTensor) -> int | None:
    found = _IN_LAYER.fullmatch(tensor.name)
    return int(found[1]) if found else None


def architecture_of(name: str, header: Header) -> str:
    """Refuses a GGUF that holds no language model."""
    architecture = header.keys.get(Keys.General.ARCHITECTURE)
    kind = gguf.GGUFType.MMPROJ if architecture == "clip" else str(header.keys.get(Keys.General.TYPE))
    if kind in _NOT_MODELS:
        raise RuncastError(f"{name} is {_NOT_MODELS[kind]}.")
    if not isinstance(architecture, str) or not architecture.isprintable():
        raise RuncastError(f"{name} names no architecture, so it holds no model that llama.cpp runs.")
    if not header.tensors:
        raise RuncastError(f"{name} holds no tensors. It may be only a vocabulary.")
    return architecture


def quantize_of(header: Header) -> str:
    """The name of the file's mix of types or, if it states none that is known, the type of most of its weights."""
    for file_type in gguf.LlamaFileType:
        if file_type == header.keys.get(Keys.General.FILE_TYPE) and file_type != gguf.LlamaFileType.GUESSED:
            return file_type.name.partition("_")[2].lower()
    elements: Counter[str] = Counter()
    for tensor in header.tensors:
        elements[tensor.format] += tensor.elements
    return max(elements, key=elements.__getitem__)


class Contents:
    """Keys are asked for by the `gguf` package's templates, such as "{arch}.block_count"."""

    def __init__(self, name: str, architecture: str, header: Header) -> None:
        self.name = name
        self.architecture = architecture
        self.tensors = {tensor.name: tensor for tensor in header.tensors}
        self._keys = header.keys
        self._by_layer: dict[int | None, list[StoredTensor]] = defaultdict(list)
        for tensor in header.tensors:
            self._by_layer[layer_of(tensor)].append(tensor)
        self.layers = self._count_layers()

    def value(self, key: str) -> Any:
        return self._keys.get(key.format(arch=self.architecture))

    def numbers(self, key: str) -> list[float]:
        """A key may hold one number, or one for each layer."""
        value = self.value(key)
        if isinstance(value, str):
            raise RuncastError(f'{self.name}: "{key.format(arch=self.architecture)}" must be a number, not a text.')
        if isinstance(value, list):
            return value
        return [] if value is None else [value]

    def size(self, key: str, default: int | None = None) -> int:
        """The largest, if layers differ. Without a default, the key is needed and may not be 0."""
        size, key_name = max(self.numbers(key), default=0), key.format(arch=self.architecture)
        if not 0 <= size < 2**31 or size != int(size):
            raise RuncastError(f'{self.name}: "{key_name}" must be a whole number below 2**31, not {size}.')
        if size:
            return int(size)
        if default is None:
            raise RuncastError(f'{self.name} gives no "{key_name}", which its architecture needs.')
        return default

    def find(self, kind: MODEL_TENSOR, layer: int | None = None, suffix: str = "weight") -> StoredTensor | None:
        """That layer's tensor, or without a layer the first that any has."""
        layers = range(self.layers) if layer is None else (layer,)
        names = (f"{TENSOR_NAMES[kind].format(bid=each)}.{suffix}" for each in layers)
        return next((self.tensors[name] for name in names if name in self.tensors), None)

    def shape(self, kind: MODEL_TENSOR) -> tuple[int, ...]:
        tensor = self.find(kind)
        if tensor is None or not tensor.elements:
            missing = TENSOR_NAMES[kind].format(bid="N")
            raise RuncastError(f'{self.name} has no tensor "{missing}.weight", which its architecture needs.')
        return tensor.shape

    def inputs(self, kind: MODEL_TENSOR) -> int:
        """The width that the first such matrix takes in; 0 if there is none."""
        tensor = self.find(kind)
        return tensor.shape[-1] if tensor else 0

    def has_bias(self, kind: MODEL_TENSOR) -> bool:
        return self.find(kind, suffix="bias") is not None

    def layers_with(self, kind: MODEL_TENSOR) -> list[int]:
        return [layer for layer in range(self.layers) if self.find(kind, layer)]

    @property
    def draft_tensors(self) -> list[StoredTensor]:
        """Those of the layers for multi-token prediction, which follow the model's own."""
        later = [layer for layer in self._by_layer if layer is not None and layer >= self.layers]
        return [
            tensor for layer in later if layer < self.size(Keys.LLM.BLOCK_COUNT) for tensor in self._by_layer[layer]
        ]

    @property
    def encoder_tensors(self) -> list[StoredTensor]:
        return [tensor for tensor in self._by_layer[None] if tensor.name.startswith(_ENCODER_PREFIXES)]

    def _count_layers(self) -> int:
        """The count of blocks takes in those for multi-token prediction, even where a file has left them out."""
        blocks = self.size(Keys.LLM.BLOCK_COUNT)
        first_draft = blocks - self.size(Keys.LLM.NEXTN_PREDICT_LAYERS, 0)
        for layer in range(blocks):
            tensors = self._by_layer.get(layer, [])
            if layer and (any(".nextn." in each.name for each in tensors) or (layer >= first_draft and not tensors)):
                return layer
            if not tensors:
                raise RuncastError(
                    f"{self.name} says that it has {blocks:,} layers, but holds no tensor of blk.{layer}."
                )
        return blocks
