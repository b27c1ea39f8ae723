"""How a network makes its output, which shows what kind of thing that is."""

from __future__ import annotations

import re
from dataclasses import dataclass

from onnxcshap.frontend.tensor_names import words_of
from onnxcshap.graph.node import Node, ancestors
from onnxcshap.structure.network import Network

_SIGMOIDS = ("Sigmoid", "HardSigmoid")
_NORMALISING = ("Softmax", "LogSoftmax")
_INNER = ("GRU", "LSTM", "RNN", "LayerNormalization", "LpNormalization", "DFT", "STFT")
_CLASS_WORDS = re.compile(r"(logit|class(es)?|cls|prob(abilit(y|ies))?|score|label|posterior)s?")
_MASK_WORDS = re.compile(r"(mask|gain|c?irm|crm)s?")
_OTHER_WORDS = re.compile(
    r"(emb(ed(ding)?)?|feat(ure)?|latent|hidden|spec(tr[a-z]+)?|psd|mel|enh(anced)?"
    r"|denoised|recon[a-z]*|wav(e|eform)?|audio|signal|filter|coef[a-z]*|tap)s?"
)


@dataclass(frozen=True)
class Ending:
    words: tuple[str, ...]  # of the output's name
    operator: str  # the ONNX operator that makes its values
    rows: int  # at how many places the last layer is applied, as to each frame of a sequence
    has_input: bool  # whether an input reaches it value by value, as one that is masked does
    is_state: bool  # whether a stream carries it on
    is_scaled: bool  # by one number that varies, as an embedding is by its length

    def _is_named(self, words: re.Pattern[str]) -> bool:
        return any(map(words.fullmatch, self.words))

    @property
    def is_squashed(self) -> bool:
        return self.operator in (*_SIGMOIDS, "Tanh")

    @property
    def is_mask(self) -> bool:
        """If it has the input's axes."""
        return not self.has_input and (self.operator in _SIGMOIDS or self._is_named(_MASK_WORDS))

    @property
    def has_classes(self) -> bool | None:
        """Of an output with one long axis. None if only its length can tell."""
        if self.rows > 1:
            return False
        if self.operator in _NORMALISING or self._is_named(_CLASS_WORDS):
            return True
        is_other = self._is_named(_OTHER_WORDS) or self._is_named(_MASK_WORDS)
        is_inner = self.operator in _INNER or self.operator.endswith("Regressor")
        is_inner = is_inner or self.has_input or self.is_state or self.is_scaled
        return False if is_other or is_inner else None


def ending_of(network: Network, name: str) -> Ending:
    """From the nodes of the output's own size that follow the last layer."""
    parts = 1 + network.is_complex
    sizes = {network.output.size, network.output.size // parts}

    def is_edge(node: Node) -> bool:
        return node.op in ("linear", "reduce", "scan", "call") or node.size not in (0, *sizes)

    last = [node for node in ancestors([network.output], is_edge) if node.axes]
    made = [node.origin.partition(" ")[0] for node in last if node.op not in ("take", "pack")]
    inputs = {node for key, node in network.explained.items() if key not in network.carries}
    layers = [node.layer for node in last if node.op == "linear" and node.size in sizes]
    # A complex layer may be applied to both parts as two rows.
    rows = (each.stencil.outputs // (each.size // min(sizes)) for each in layers)
    return Ending(
        tuple(words_of(name.rpartition("/")[2])),
        made[-1] if made else "",
        max(rows, default=1),
        any(node in inputs and node.size in sizes for node in last),
        network.output in network.carries.values(),
        any(node.size == 1 for node in last) and not {"Exp", *_NORMALISING} & {*made},
    )
