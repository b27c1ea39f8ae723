"""ENVI, TIFF and PolSARpro scenes, as other libraries write and read them."""

import json
import os
import sys
import tracemalloc
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import rasterio
import scipy.io
import spectral.io.envi
import tifffile
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.transform import GCPTransformer
from test_formats import hdf5, magnitudes, read, real

from onnxcshap import Explainer
from onnxcshap.errors import InputError
from onnxcshap.inputs.formats import rasters
from onnxcshap.inputs.formats.bands import chosen_bands
from onnxcshap.inputs.formats.faults import reading
from onnxcshap.inputs.formats.gdal import write_geotiff
from onnxcshap.inputs.formats.georeference import Georeference
from onnxcshap.inputs.formats.openers import contents_of, files_read
from onnxcshap.inputs.formats.readers import open_data, read_data
from onnxcshap.inputs.formats.source import Source
from onnxcshap.inputs.intake import Intake
from onnxcshap.plumbing.files import check_not_source

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

PARTS = np.random.default_rng(0).integers(-999, 999, (20, 37, 4, 2)).astype(np.float32)
SCENE = PARTS.view(np.complex64)[..., 0]
PLANES = np.moveaxis(SCENE, -1, 0)
MATRIX = SCENE[..., :3, None] * SCENE[..., None, :3].conj()
UPPER = MATRIX[(..., *np.triu_indices(3))]
T3 = ("T11", "T12", "T13", "T22", "T23", "T33")
CONFIG = (
    "Nrow\n20\n---------\nNcol\n37\n---------\nPolarCase\nmonostatic\n---------\nPolarType\nfull\n"
)
UTM = "{UTM, 2, 3, 500000, 4100000, 10, 20, 33, North, WGS-84, units=Meters}"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def envi(header, array, **options):
    spectral.io.envi.save_image(header, array, **{"ext": ".bin", "force": True} | options)


def gdal_tiff(name, array, **options):
    profile = {"height": array.shape[0], "width": array.shape[1], "count": array.shape[2]}
    with rasterio.open(name, "w", "GTiff", **profile | {"dtype": array.dtype} | options) as file:
        file.write(np.moveaxis(array, -1, 0))


def polsarpro(folder, letter, save=lambda name, plane: plane.tofile(f"{name}.bin"), config=CONFIG):
    os.makedirs(folder)
    planes = dict(zip(["s11", "s12", "s21", "s22"], PLANES, strict=True)) if letter == "s" else {}
    for name, plane in zip(T3, np.moveaxis(UPPER, -1, 0), strict=True) if letter != "s" else ():
        parts = (
            {"_real": plane.real, "_imag": plane.imag} if name[1] != name[2] else {"": plane.real}
        )
        planes |= {letter + name[1:] + part: values for part, values in parts.items()}
    for name, plane in planes.items():
        save(f"{folder}/{name}", plane)
    np.ones((20, 37), "f4").tofile(f"{folder}/mask_valid_pixels.bin")
    if config:
        Path(folder, "config.txt").write_bytes(config.encode())


def open_raster(path):
    """The scene that patches are cut from."""
    source = Source.parse(path)
    with reading(source.path):
        contents = contents_of(source)
        scene = rasters.as_raster(contents[source.name or next(iter(contents))](), source)
        return chosen_bands(rasters.cropped(scene, source), source, None, "")


def check_scene(path, expected):
    scene = open_raster(path)
    assert (scene.kind, scene.shape) == ("raster", expected.shape)
    assert scene.is_complex == np.iscomplexobj(expected)
    for key in [(), (slice(3, 19), slice(15, 34)), (slice(1, None, 3), slice(-2, 99))]:
        np.testing.assert_array_equal(scene.read(key), expected[key])
    return scene


@pytest.mark.parametrize("interleave", ["bsq", "bil", "bip"])
@pytest.mark.parametrize("order", [0, 1])
def test_envi(interleave, order):
    for array in (SCENE, SCENE.astype("c16"), SCENE.real, SCENE.real.astype("i2")):
        envi("x.hdr", array, interleave=interleave, byteorder=order)
        check_scene("x.hdr", array)
        np.testing.assert_array_equal(read_data("x.bin"), array[None])


@pytest.mark.parametrize(
    "data, header", [("x.dat", "x.dat.hdr"), ("x", "x.hdr"), ("a #?.img", "a #?.HDR")]
)
def test_envi_from_windows_with_an_offset(data, header):
    envi("t.hdr", SCENE, byteorder=1, metadata={"band names": ["HH", "HV", "VH", "VV"]})
    text = Path("t.hdr").read_text().replace("offset = 0", "offset = 7").replace("HV ,", "HV,\n")
    text += "description = {Münster}\nwavelength = {5.6, 5.6, 5.6, 5.6}\n"
    Path(header).write_bytes(text.replace("\n", "\r\n").encode("cp1252"))
    Path(data).write_bytes(b"skipped" + Path("t.bin").read_bytes())
    for path in (data, header, f"{data}:type=cf32_be"):
        assert check_scene(path, SCENE).channel_names == ("HH", "HV", "VH", "VV")
    with pytest.raises(InputError, match="gives the type cf32_be, and not cf32_le"):
        read_data(f"{data}:type=cf32_le")
    assert set(files_read(data)) == set(files_read(header)) == {Path(data), Path(header)}
    for given, other in ((data, header), (header, data)):
        with pytest.raises(InputError, match="is read with the input file"):
            check_not_source(Path(other), input=f"{given}:bands=HH")


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("byte order = 0", "", "'byte order = 0' or 'byte order = 1'"),
        ("interleave = bip", "", "'interleave = bsq' or"),
        ("interleave = bip", "\tinterleave = bip", "must start a line, with no tabs"),
        ("data type = 6", "", "data type = 4"),
        ("lines = 20", "lines = 21", "has 23,680 bytes, and x.hdr describes 24,864"),
    ],
)
def test_envi_is_never_guessed(old, new, message):
    envi("x.hdr", SCENE)
    Path("x.hdr").write_text(Path("x.hdr").read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        read_data("x.bin")


def test_a_header_of_two_files_or_none():
    envi("x.hdr", SCENE)
    SCENE.tofile("x.img")
    with pytest.raises(InputError, match="may describe x.bin or x.img"):
        read_data("x.hdr")
    os.rename("x.hdr", "y.hdr")
    with pytest.raises(InputError, match="no data of its name"):
        read_data("y.hdr")


TIFFS = {
    "strips": lambda: gdal_tiff("x.tif", SCENE),
    "sentinel": lambda: gdal_tiff("x.tif", SCENE, dtype="complex_int16", blockysize=1),
    "lzw": lambda: gdal_tiff("x.tif", SCENE, compress="lzw", interleave="band", endianness="big"),
    "tiles": lambda: tifffile.imwrite(
        "x.tif", SCENE, photometric=1, planarconfig="contig", tile=(16, 16), compression="zlib"
    ),
    "planar": lambda: tifffile.imwrite(
        "x.tif", PLANES, photometric=1, planarconfig="separate", byteorder=">", bigtiff=True
    ),
    "pages": lambda: tifffile.imwrite("x.tif", PLANES, photometric=1),
    "a page for each row": lambda: tifffile.imwrite("x.tif", SCENE, photometric=1),
}


@pytest.mark.parametrize("way", TIFFS)
def test_tiff(way):
    TIFFS[way]()
    check_scene("x.tif", SCENE)
    np.testing.assert_array_equal(read("x.tif", magnitudes(4, 20, 37, 2, axis=-1)), PLANES[None])


def test_pages():
    grid = PLANES.reshape(2, 2, 20, 37)
    for array, options in ((grid, {}), (grid, {"planarconfig": "separate"}), (PLANES, {})):
        tifffile.imwrite("x.tif", array, photometric=1, **options)
        np.testing.assert_array_equal(read_data("x.tif"), tifffile.imread("x.tif"))
    samples = read("x.tif:only=1-2", magnitudes(1, 20, 37, 2, axis=-1))
    np.testing.assert_array_equal(samples, PLANES[1:3, None])
    tifffile.imwrite("x.tif", PLANES[0, :5], append=True)
    with pytest.raises(InputError, match="several arrays: page1"):
        read("x.tif", real(5, 37))
    np.testing.assert_array_equal(read_data("x.tif:page5")[0, ..., 0], PLANES[0, :5])


def test_overviews_are_no_pages_and_damage_is_named():
    gdal_tiff("x.tif", SCENE, compress="deflate")
    Path("cut.tif").write_bytes(Path("x.tif").read_bytes()[:3000])
    with rasterio.open("x.tif", "r+") as file:
        file.build_overviews([2])
    check_scene("x.tif", SCENE)
    with pytest.raises(InputError, match="cannot read cut.tif: it is truncated"):
        read_data("cut.tif")


def test_a_tiff_picture_needs_its_scale():
    pixels = (SCENE.real[..., :3] % 256).astype("u1")
    Image.fromarray(pixels).save("x.tiff", compression="tiff_lzw")
    with pytest.raises(InputError, match="scale=unit .divided by 255"):
        read("x.tiff", real(20, 37, 3))
    np.testing.assert_array_equal(read("x.tiff:scale=unit", real(20, 37, 3))[0], pixels / 255)


SAVERS = {
    "config": {},
    "windows": {"config": "\ufeff" + CONFIG.replace("\n", "\r\n")},
    "headers": {"save": lambda name, plane: envi(f"{name}.bin.hdr", plane, ext="")},
    "snap": {
        "save": lambda n, plane: envi(f"{n}.hdr", plane, ext=".img", byteorder=1),
        "config": "",
    },
    "tiff": {"save": lambda name, plane: tifffile.imwrite(f"{name}.tif", plane), "config": ""},
}


@pytest.mark.parametrize("way", SAVERS)
def test_polsarpro(way):
    polsarpro("S2", "s", **SAVERS[way])
    polsarpro("S2/T3", "T", **SAVERS[way])
    polsarpro("C3", "C", **SAVERS[way])
    assert check_scene("S2", SCENE).channel_names == ("HH", "HV", "VH", "VV")
    assert check_scene("S2/T3", UPPER).channel_names == T3
    assert check_scene("C3", UPPER).channel_names == tuple(f"C{name[1:]}" for name in T3)
    check_scene(min(Path("C3").glob("C22.[bit]*")), UPPER[..., 3:4].real)


def test_polsarpro_faults():
    polsarpro("T3", "T")
    assert Path("T3/config.txt") in files_read("T3") and len(files_read("T3")) == 10
    envi("T3/T22.bin.hdr", UPPER[..., 3].real.T, ext="")
    with pytest.raises(InputError, match=r"T22.bin: its header gives the size \(37, 20\)"):
        read_data("T3")
    os.remove("T3/T23_imag.bin")
    with pytest.raises(InputError, match="lacks the files of T23_imag"):
        read_data("T3")
    polsarpro("bare", "T", config="")
    with pytest.raises(InputError, match="no config.txt gives Nrow"):
        read_data("bare")


def test_recordings_that_are_named_like_elements():
    os.mkdir("set")
    for number in range(10, 23):
        SCENE[0, number].tofile(f"set/s{number}.bin")
    np.testing.assert_array_equal(read_data("set:type=cf32_le"), SCENE[0, 10:23])


def test_the_ways_that_models_take_a_matrix():
    polsarpro("T3", "T")
    polsarpro("S2", "s")
    nine = np.delete(UPPER.copy().view("f4"), [1, 7, 11], -1)
    names = check_scene("T3:bands=real", nine).channel_names
    assert names[:4] == ("T11", "T12_real", "T12_imag", "T13_real")
    check_scene("T3:bands=matrix", MATRIX.reshape(20, 37, 9))
    check_scene("T3:bands=T33+t21+1", MATRIX[..., [2, 1, 0], [2, 0, 0]])
    check_scene("T3:bands=T11+T23_imag", nine[..., [0, 7]])
    np.testing.assert_array_equal(read("T3", real(20, 37, 9))[0], nine)
    np.testing.assert_array_equal(read("T3", real(9, "h", "w"))[0], np.moveaxis(nine, -1, 0))
    whole = read("T3", magnitudes(9, "h", "w", 2, axis=-1))[0]
    np.testing.assert_array_equal(whole, np.moveaxis(MATRIX.reshape(20, 37, 9), -1, 0))
    patch = read("T3:at=5x9", real(9, 4, 4))[0]
    np.testing.assert_array_equal(patch, np.moveaxis(nine[3:7, 7:11], -1, 0))
    hh, hv, vh, vv = PLANES
    pauli = np.stack([hh + vv, hh - vv, hv + vh], -1) / np.sqrt(2)
    np.testing.assert_allclose(open_raster("S2:bands=pauli").read(()), pauli, atol=1e-3)
    for path, model, message in [
        ("S2", magnitudes(3, 20, 37, 2, axis=-1), r"add bands=HH\+HV\+VV or bands=pauli"),
        ("T3", real(3, 20, 37), r"add bands=T11\+T22\+T33"),
        ("T3:bands=T14", real(3, 20, 37), "no band is named 'T14'; bands= takes names .T11, T12"),
    ]:
        with pytest.raises(InputError, match=message):
            read(path, model)


def test_crops_and_patches():
    envi("x.hdr", SCENE)
    np.save("x.npy", PLANES)
    first, last = magnitudes(4, 5, 6, 2, axis=-1), magnitudes(5, 6, 4, 2, axis=-1)
    for options in ("at=10x20", "row=8-12,column=17-22"):
        for name in ("x.bin", "x.npy"):
            np.testing.assert_array_equal(
                read(f"{name}:{options}", first)[0], PLANES[:, 8:13, 17:23]
            )
            np.testing.assert_array_equal(read(f"{name}:{options}", last)[0], SCENE[8:13, 17:23])
    np.testing.assert_array_equal(
        read("x.bin:at=3x4", magnitudes(4, 2, axis=-1)), SCENE[None, 3, 4]
    )
    one = read("x.bin:at=2x3,bands=2", magnitudes(2, 5, 6, axis=1))
    np.testing.assert_array_equal(one.reshape(5, 6), SCENE[:5, :6, 1])
    for options, model, message in [
        ("", first, "20×37 pixels, and the model takes 5×6; add at=10x18"),
        (":at=1x20", first, "takes rows 2-17 and columns 3-34"),
        (":row=0-5,column=0-6", first, "as cropped, it has 6×7 pixels"),
        (":row=0-20", first, "within 0-19"),
        (":at=9x9", magnitudes(4, "h", "w", 2, axis=-1), "row=A-B,column=C-D"),
        (":at=9x9", magnitudes(4, 4, 4, 2, axis=-1), "add channels=keep .* or channels=move"),
    ]:
        with pytest.raises(InputError, match=message):
            read(f"x.bin{options}", model)


def test_any_file_of_one_scene():
    np.save("first.npy", PLANES[None])
    np.save("cube.npy", SCENE[:4, :9])
    hdf5("x.h5", scene=SCENE, labels=SCENE.real[..., 0])
    scipy.io.savemat("x.mat", {"scene": SCENE})
    Image.fromarray(pixels := (SCENE.real[..., :3] % 256).astype("u1")).save("x.png")
    for path in ("first.npy", "x.h5:scene", "x.mat"):
        check_scene(path, SCENE)
    check_scene("x.h5:labels", SCENE.real[..., :1])
    check_scene("x.png:bands=3+1", pixels[..., [2, 0]])
    with pytest.raises(InputError, match="add band_axis=first"):
        open_raster("cube.npy")
    np.testing.assert_array_equal(open_raster("cube.npy:band_axis=last").read(()), SCENE[:4, :9])


def test_folders_of_scenes():
    polsarpro("set/b/T3", "T")
    envi("set/a.hdr", UPPER[::-1], ext="", metadata={"band names": list(T3)})
    rows = open_data("set")
    assert [rows.name(0), rows.name(1)] == ["a", "b/T3"]
    np.testing.assert_array_equal(rows[:], [UPPER[::-1], UPPER])
    assert rows.axes[-1].labels == T3
    polsarpro("both/T3", "T")
    polsarpro("both/C3", "C")
    with pytest.raises(InputError, match="both/C3 has the channels C11"):
        open_data("both")


def test_channel_names_reach_the_legend():
    polsarpro("T3", "T")
    model = magnitudes(6, 6, 3, 2, axis=-1)  # whose shape does not show the channels
    axes = Explainer(model)("T3:at=5x5").legend.features[""]
    assert [(axis.name, axis.labels) for axis in axes] == [
        ("channel", T3),
        ("row", ()),
        ("column", ()),
    ]
    assert not any(axis.labels for axis in Intake(model).network().legend.features[""])


def test_a_background_has_the_same_channels():
    polsarpro("T3", "T")
    polsarpro("C3", "C")
    explainer = Explainer(magnitudes(6, 5, 3, 2, axis=-1), "T3:at=9x9")
    assert explainer("T3:at=5x5").values.any()
    for path in ("C3:at=5x5", "T3:at=5x5,bands=T11+T22+T33+T12+T13+T23"):
        with pytest.raises(InputError, match="the background has the channels T11, T12, T13"):
            explainer(path)


def test_other_headers():
    with rasterio.open("x.bil", "w", "EHdr", 37, 20, 4, dtype="int16") as file:
        file.write(PLANES.real.astype("i2"))
    check_scene("x.bil", SCENE.real)
    SCENE.tofile("capture.dat")
    Path("capture.dat.hdr").write_bytes(b"\x09\x07\x02\x00\x04strt")  # as GNU Radio's starts
    np.testing.assert_array_equal(read_data("capture.dat:type=cf32_le"), SCENE.reshape(1, -1))


def test_a_window_of_a_large_scene():
    header = "ENVI\nsamples=20000\nlines=20000\nbands=1\ndata type=6\nbyte order=0\n"
    Path("x.hdr").write_text(header)
    with open("x.bin", "wb") as file:
        file.seek(8 * 20000**2 - 32)
        SCENE[0, 0].tofile(file)
    tracemalloc.start()
    window = open_raster("x.bin").read((slice(19990, None), slice(19996, None)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(window[-1, :, 0], SCENE[0, 0])
    assert peak < 2**22


def ground(file, row, column):
    if file.gcps[0]:
        with GCPTransformer(file.gcps[0]) as transformer:
            return transformer.xy(row, column, offset="ul")
    return file.xy(row, column, offset="ul")


@pytest.mark.parametrize("way", ["transform", "tie points", "map info"])
def test_a_map_lies_where_its_scene_does(way):
    turned = rasterio.Affine(10, 2, 500000, 3, -10, 4100000)
    corners = [
        GroundControlPoint(r, c, 9 + c / 99, 50 - r / 80 + c / 500)
        for r in (0, 20)
        for c in (0, 37)
    ]
    if way == "map info":
        envi("x.hdr", SCENE, metadata={"map info": UTM})
    elif way == "transform":
        gdal_tiff("x.tif", SCENE, crs="EPSG:32633", transform=turned)
    else:
        gdal_tiff("x.tif", SCENE, crs="EPSG:4326", gcps=corners)
    path = "x.bin" if way == "map info" else "x.tif"
    place = open_raster(f"{path}:row=2-19,column=1-36").georeference
    assert Georeference(**json.loads(json.dumps(asdict(place)))) == place
    write_geotiff(
        "map.tif", SCENE.real[:3, :5], ["class", "margin", "水", "a<b"], place.coarser(1.5, 4, 3)
    )
    np.testing.assert_array_equal(tifffile.imread("map.tif"), SCENE.real[:3, :5])
    with rasterio.open(path) as scene, rasterio.open("map.tif") as found:
        assert found.descriptions == ("class", "margin", "水", "a<b")
        assert (found.crs or found.gcps[1]).to_epsg() == (4326 if way == "tie points" else 32633)
        np.testing.assert_allclose(ground(found, 2, 4), ground(scene, 9.5, 17), rtol=1e-12)
        if way == "map info":
            assert ground(scene, 2, 1) == (500000, 4100000)
    assert sorted(os.listdir()) == sorted({"map.tif", *map(str, files_read(path))})


@pytest.mark.parametrize("name", ["x.tif", "gains.hdr", "reflectance.hdr"])
def test_scales_and_offsets_are_applied_or_not_as_asked(name):
    counts, gains, offsets = SCENE.real.astype("i2"), [0.5, 2, 1, 4], [0, 1, -3, 0]
    gdal_tiff("x.tif", counts)
    with rasterio.open("x.tif", "r+") as file:
        file.scales, file.offsets = gains, offsets
    envi("gains.hdr", counts, metadata={"data gain values": gains, "data offset values": offsets})
    envi("reflectance.hdr", counts, metadata={"reflectance scale factor": 8})
    meant = counts * gains + offsets
    if name == "reflectance.hdr":
        meant = np.asarray(spectral.io.envi.open(name, "reflectance.bin")[:, :, :])
    with pytest.raises(InputError, match="add scale=file .* or scale=none"):
        read(name, real(20, 37, 4))
    np.testing.assert_array_equal(read(f"{name}:scale=none", real(20, 37, 4))[0], counts)
    found = read(f"{name}:scale=file,bands=3+2", real(20, 37, 2))[0]
    np.testing.assert_array_equal(found, meant[..., [2, 1]])


def test_pixels_with_no_data():
    gap = float(SCENE.real[3, 4, 0])
    gdal_tiff("x.tif", SCENE.real, nodata=gap)
    with pytest.raises(InputError, match="pixels with no data; add fill=0"):
        read("x.tif", real(20, 37, 4))
    with rasterio.open("x.tif") as file:
        expected = file.read(masked=True).filled(7)
    np.testing.assert_array_equal(read("x.tif:fill=7", real(4, 20, 37))[0], expected)
    ignored = {"data ignore value": float(UPPER[3, 4, 0].real)}
    polsarpro("T3", "T", lambda name, plane: envi(f"{name}.hdr", plane, metadata=ignored))
    assert read("T3:fill=7", real(20, 37, 9))[0, 3, 4, 0] == 7


def test_a_mask_band_marks_pixels_with_no_data():
    gdal_tiff("x.tif", SCENE.real)
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True), rasterio.open("x.tif", "r+") as file:
        file.write_mask(SCENE.real[..., 0] > 0)
    with pytest.raises(InputError, match="pixels with no data; add fill=0"):
        read("x.tif", real(20, 37, 4))
    with rasterio.open("x.tif") as file:
        expected = file.read(masked=True).filled(7)
    np.testing.assert_array_equal(read("x.tif:fill=7", real(4, 20, 37))[0], expected)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_gdal_cannot_take():
    gdal_tiff("x.tif", SCENE)
    os.rename("x.tif", "\udcfc.tif")
    with pytest.raises(InputError, match="its path is not UTF-8"):
        read_data("\udcfc.tif")


def test_bands_that_are_named_as_parts():
    names = [f"{part}_{channel}" for channel in ("HH", "HV", "VH", "VV") for part in "iq"]
    envi("x.hdr", PARTS.reshape(20, 37, 8), metadata={"band names": names})
    np.testing.assert_array_equal(read("x.hdr", magnitudes(4, 20, 37, 2, axis=-1))[0], PLANES)
    np.testing.assert_array_equal(read("x.hdr", real(20, 37, 8))[0], PARTS.reshape(20, 37, 8))
    for bands in ("VV+HH", "i_VV+q_VV+i_HH+q_HH"):
        found = read(f"x.hdr:bands={bands}", magnitudes(2, 20, 37, 2, axis=-1))[0]
        np.testing.assert_array_equal(found, PLANES[[3, 0]])
    with pytest.raises(InputError, match=r"add bands=HH\+HV\+VV"):
        read("x.hdr", magnitudes(3, 20, 37, 2, axis=-1))
