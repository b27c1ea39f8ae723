"""Compiles LLVM IR for this processor, through a cache on disk."""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from onnxcshap.plumbing.files import atomic_write

_DIGEST_BYTES = 32


def cache_folder() -> Path | None:
    """None where the user names no folder and has no home directory."""
    for variable, below in (("ONNXCSHAP_CACHE", ""), ("XDG_CACHE_HOME", "onnxcshap")):
        if named := os.environ.get(variable):
            folder = os.path.expanduser(named)
            return None if folder.startswith("~") else Path(folder, below)
    home = Path(os.path.expanduser("~"))  # which stays "~" if there is none
    return home / ".cache" / "onnxcshap" if home.is_absolute() and os.path.isdir(home) else None


def _read_cached(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    return None


def _write_cached(path: Path, code: bytes) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(hashlib.sha256(code).digest() + code)


@contextlib.contextmanager
def _sparing_registers() -> Iterator[None]:
    """These two passes spill a long formula's registers. Numba shares the options."""
    llvm.set_option("", "-enable-misched=false")
    llvm.set_option("", "-disable-machine-licm=true")
    try:
        yield
    finally:
        llvm.set_option("", "-enable-misched=true")
        llvm.set_option("", "-disable-machine-licm=false")


class Compiler:
    """Each source defines one function, `@kernel`. Its code stays loaded for good."""

    def __init__(self, disabled: str) -> None:
        """`disabled` is a prefix of the processor features to do without, such as "avx512"."""
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features = llvm.get_host_cpu_features()
        for name in features:
            features[name] &= not (disabled and name.startswith(disabled))
        self.vector_bytes = 64 if features.get("avx512f") else 32 if features.get("avx") else 16
        self.registers = 32 if features.get("avx512f") or features.get("neon") else 16
        cpu = llvm.get_host_cpu_name()
        self._identity = (
            f"{llvmlite.__version__} {llvm.get_process_triple()} {cpu} {features.flatten()}"
        )
        target = llvm.Target.from_triple(llvm.get_process_triple())
        self._machine = target.create_target_machine(cpu, features.flatten(), opt=2, jit=True)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._machine)
        self._addresses: dict[str, int] = {}
        self._lock = threading.Lock()

    def _object_code(self, name: str, source: str, is_formula: bool) -> bytes:
        """A file that is missing, damaged or unwritable only costs a compilation."""
        folder = cache_folder()
        if folder and (cached := _read_cached(folder / f"{name}.o")):
            return cached
        module = llvm.parse_assembly(source.replace("@kernel", f"@{name}"))
        module.triple, module.data_layout = self._machine.triple, str(self._machine.target_data)
        module.verify()
        with _sparing_registers() if is_formula else contextlib.nullcontext():
            code: bytes = self._machine.emit_object(module)
        if folder:
            _write_cached(folder / f"{name}.o", code)
        return code

    def address(self, source: str, is_formula: bool = False) -> int:
        name = "k" + hashlib.sha256((self._identity + source).encode()).hexdigest()[:40]
        with self._lock:
            if name not in self._addresses:
                code = self._object_code(name, source, is_formula)
                self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
                self._engine.finalize_object()
                self._addresses[name] = self._engine.get_function_address(name)
            return self._addresses[name]


_compiler_for = cache(Compiler)


def host_compiler() -> Compiler:
    return _compiler_for(os.environ.get("ONNXCSHAP_DISABLE_CPU_FEATURES", ""))
