"""The processor that kernels are compiled for, and its vector registers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np


class Registers(NamedTuple):
    """The vector registers, as they hold one number type."""

    number: int
    lanes: int
    is_neon: bool  # which multiplies a vector by one lane of another, and has no masked loads


@dataclass(frozen=True)
class Processor:
    """In LLVM's terms."""

    triple: str
    name: str
    features: Mapping[str, bool]

    @classmethod
    def host(cls, disabled: str) -> Processor:
        """`disabled` is a prefix of the features to do without, such as "avx512"."""
        features = llvm.get_host_cpu_features()
        for name in features:
            features[name] &= not (disabled and name.startswith(disabled))
        return cls(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)

    @property
    def is_arm(self) -> bool:
        """Every 64-bit ARM has NEON, though some systems list no features at all."""
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def flags(self) -> str:
        # The name of a core may imply SVE where the system, or a virtual machine, has it off.
        features = {**self.features, **({"sve": False, "sme": False} if self.is_arm else {})}
        return ",".join("-+"[is_on] + name for name, is_on in sorted(features.items()))

    def registers(self, dtype: np.dtype[Any]) -> Registers:
        if self.is_arm:
            return Registers(32, 16 // dtype.itemsize, True)
        if self.features.get("avx512f"):
            return Registers(32, 64 // dtype.itemsize, False)
        return Registers(16, (32 if self.features.get("avx") else 16) // dtype.itemsize, False)

    def target_machine(self, optimisation: int) -> llvm.TargetMachine:
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.name, self.flags, opt=optimisation, jit=True)
