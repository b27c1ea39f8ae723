"""Compiles LLVM IR for this processor, through a cache on disk."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from onnxcshap.graph.formula import MEANINGS
from onnxcshap.plumbing.files import atomic_write
from onnxcshap.runtime.cpu.processor import Processor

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
def sparing_registers(processor: Processor, is_formula: bool) -> Iterator[None]:
    """These two passes spill the registers of a long formula, and of a matrix kernel on some ARM
    cores. Numba shares the options."""
    if not (is_formula or processor.is_arm):
        yield
        return
    llvm.set_option("", "-enable-misched=false")
    llvm.set_option("", "-disable-machine-licm=true")
    try:
        yield
    finally:
        llvm.set_option("", "-enable-misched=true")
        llvm.set_option("", "-disable-machine-licm=false")


def _link_windows_mathematics() -> None:
    """LLVM would take `exp` and the like from whichever loaded DLL has that name."""
    library = ctypes.CDLL("ucrtbase")
    for name in (op + suffix for op in MEANINGS for suffix in ("", "f")):
        if hasattr(library, name):
            llvm.add_symbol(name, ctypes.cast(library[name], ctypes.c_void_p).value)


def _one_module(sources: Mapping[str, str]) -> str:
    """These kernels under their names. What several of them declare stands once."""
    functions, shared = [], dict[str, None]()
    for name, source in sources.items():
        declarations, _, rest = source.partition("define void @kernel")
        body, _, attributes = rest.rpartition("}\nattributes")
        shared |= dict.fromkeys([*declarations.splitlines(), f"attributes{attributes}"])
        functions.append(f"define void @{name}{body}}}")
    return "\n".join([*shared, *functions])


class Compiler:
    """Each source defines one function, `@kernel`. Its code stays loaded for good."""

    def __init__(self, disabled: str) -> None:
        """`disabled` is a prefix of the processor features to do without, such as "avx512"."""
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        if sys.platform == "win32":
            _link_windows_mathematics()
        self.processor = host = Processor.host(disabled)
        self._identity = f"{llvmlite.__version__} {host.triple} {host.name} {host.flags}"
        self._machine, self._drafter = host.target_machine(2), host.target_machine(0)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._machine)
        self._addresses: dict[str, int] = {}
        self._lock = threading.Lock()

    def _name(self, source: str) -> str:
        return "k" + hashlib.sha256((self._identity + source).encode()).hexdigest()[:40]

    def _emitted(self, source: str, machine: llvm.TargetMachine) -> bytes:
        module = llvm.parse_assembly(source)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        return bytes(machine.emit_object(module))

    def _load(self, file: str, names: Iterable[str], emit: Callable[[], bytes]) -> None:
        """A file that is missing, damaged or unwritable only costs a compilation."""
        folder = cache_folder()
        if not (code := folder and _read_cached(folder / f"{file}.o")):
            code = emit()
            if folder:
                _write_cached(folder / f"{file}.o", code)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self._addresses |= {name: self._engine.get_function_address(name) for name in names}

    def address(self, source: str, is_formula: bool = False) -> int:
        name = self._name(source)

        def emit() -> bytes:
            with sparing_registers(self.processor, is_formula):
                return self._emitted(source.replace("@kernel", f"@{name}"), self._machine)

        with self._lock:
            if name not in self._addresses:
                self._load(name, [name], emit)
            return self._addresses[name]

    def drafts(self, sources: Sequence[str]) -> list[int | None]:
        """Unoptimised code, which is ready several times sooner. None where optimised code is."""
        folder, names = cache_folder(), list(map(self._name, sources))
        with self._lock:
            missing = {
                f"draft_{name}": source
                for name, source in zip(names, sources, strict=True)
                if name not in self._addresses
                and not (folder and os.path.exists(folder / f"{name}.o"))
            }
            if new := {name: s for name, s in missing.items() if name not in self._addresses}:
                file = self._name("".join(new))
                self._load(file, new, lambda: self._emitted(_one_module(new), self._drafter))
            return [
                self._addresses[d] if (d := f"draft_{name}") in missing else None for name in names
            ]


_compiler_for = cache(Compiler)


def host_compiler() -> Compiler:
    return _compiler_for(os.environ.get("ONNXCSHAP_DISABLE_CPU_FEATURES", ""))
