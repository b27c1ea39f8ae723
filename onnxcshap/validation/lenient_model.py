"""A model that is bound to data even if it is faulty, so that the checks can say how."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from onnxcshap.bound_model import BoundModel
from onnxcshap.errors import InputError, ModelError
from onnxcshap.frontend.model import Model
from onnxcshap.network import Network
from onnxcshap.samples import Example
from onnxcshap.structure.layout import Layout


class LenientModel(BoundModel):
    def __init__(self, model: Model, layout: str | None, fixed: Sequence[str]) -> None:
        super().__init__(model, None, layout, None, fixed)
        self.layout_doubt = ""
        self._refusals: dict[Hashable, ModelError] = {}

    @property
    def layout(self) -> str | None:
        """A fault may be what hides the layout, so the checks go on without one."""
        return "real" if self.layout_doubt else self._layout

    def network_or_refusal(self, examples: Mapping[str, Example]) -> Network | ModelError:
        key = tuple(examples.items()), self.known
        try:
            return self._refusals.get(key) or self._analysed(examples, self.layout, self.known)
        except ModelError as error:
            return self._refusals.setdefault(key, error)
        except InputError as error:
            if self.layout:
                raise
            self.layout_doubt = str(error)
            return self.network_or_refusal(examples)

    def _layouts_shown(self, examples: Mapping[str, Example]) -> Sequence[Layout]:
        network = self.network_or_refusal(examples)
        return network.layouts if isinstance(network, Network) else ()
