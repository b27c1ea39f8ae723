"""Takes data for a model even if that is faulty, so that the checks can say how."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from onnxcshap.errors import InputError, ModelError
from onnxcshap.frontend.model import Model
from onnxcshap.inputs.intake import Intake
from onnxcshap.plumbing.arrays import Array
from onnxcshap.structure.batching import batching_of
from onnxcshap.structure.example import Example
from onnxcshap.structure.layout import Layout
from onnxcshap.structure.network import Network


class LenientIntake(Intake):
    def __init__(self, model: Model, **options: Any) -> None:
        super().__init__(model, **options)
        self.layout_doubt = ""
        self._refusals: dict[Hashable, ModelError] = {}

    @property
    def checked_layout(self) -> str | None:
        """A fault may be what hides the layout, so the checks go on without one."""
        return "real" if self.layout_doubt else self.layout

    def network_or_refusal(self, examples: Mapping[str, Example]) -> Network | ModelError:
        key, layout = (tuple(examples.items()), self.hints), self.checked_layout
        try:
            return self._refusals.get(key) or self.analysed(examples, layout, self.hints)
        except ModelError as error:
            return self._refusals.setdefault(key, error)
        except InputError as error:
            if layout:
                raise
            self.layout_doubt = str(error)
            return self.network_or_refusal(examples)

    def _check_batching(self, arrays: Mapping[str, Array], role: str) -> None:
        """The check `batch` names the node that mixes samples, wherever a batch can run."""
        if not batching_of(self.model).axes:
            super()._check_batching(arrays, role)

    def _layouts_shown(self, given: Mapping[str, Example]) -> Sequence[Layout]:
        network = self.network_or_refusal(self.examples(given))
        return network.layouts if isinstance(network, Network) else ()
