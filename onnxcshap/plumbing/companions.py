"""Files that are read together, such as raw data and its header. Only their names are looked at."""

from pathlib import Path

POLSARPRO_CONFIG = "config.txt"
# What a header `x.hdr` may describe, besides `x` itself.
HEADED_SUFFIXES = (
    *(".bin", ".dat", ".raw", ".img", ".iq", ".cfl"),
    *(".bsq", ".bil", ".bip", ".envi", ".slc", ".flt"),
)
_SIGMF = (".sigmf-meta", ".sigmf-data")
_WORLD_FILES = (".tfw", ".tifw", ".wld", ".prj")


def header_of(path: Path) -> Path | None:
    """`x.bin.hdr`, or else `x.hdr`."""
    names = [stem + suffix for stem in (path.name, path.stem) for suffix in (".hdr", ".HDR")]
    return next(filter(Path.is_file, map(path.with_name, names)), None)


def described_by(header: Path) -> list[Path]:
    """The files that a header may be for."""
    if header.with_suffix("").is_file():
        return [header.with_suffix("")]
    spellings = ((suffix, suffix.upper()) for suffix in HEADED_SUFFIXES)
    found = (next(filter(Path.is_file, map(header.with_suffix, each)), None) for each in spellings)
    return list(filter(None, found))


def with_companions(path: Path) -> list[Path]:
    """A file, and those beside it that may be read with it."""
    suffix = path.suffix.lower()
    if suffix in _SIGMF:
        return list(map(path.with_suffix, _SIGMF))
    if suffix == ".hdr":
        return [path, *described_by(path)]
    others = [path.with_name(POLSARPRO_CONFIG)] * (suffix in (".bin", ".img", ".tif", ".tiff"))
    if (header := header_of(path)) or suffix in (".tif", ".tiff"):
        others += [*filter(None, [header]), path.with_name(f"{path.name}.aux.xml")]
        others += map(path.with_suffix, _WORLD_FILES)
    return [path, *filter(Path.is_file, others)]
