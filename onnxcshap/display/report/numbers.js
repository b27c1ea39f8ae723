"use strict";
// Reads back what packing.py writes, and sums it. A plane's rows lie one after another.

const SUM_DIGITS = 6;

function number(x, digits = 3) {
  const rounded = Number(x.toPrecision(digits)), size = Math.abs(rounded);
  return (size && (size < 1e-3 || size >= 1e6) ? rounded.toExponential() : String(rounded)).replaceAll("-", "−");
}
const signed = (x, digits) => (x > 0 ? "+" : "") + number(x, digits);

const HALVES = Float32Array.from({ length: 65536 }, (_, bits) => {
  const exponent = (bits >> 10) & 31, fraction = (bits & 1023) / 1024;
  const size = exponent === 31 ? NaN : exponent ? (1 + fraction) * 2 ** (exponent - 15) : fraction * 2 ** -14;
  return bits >> 15 ? -size : size;
});

function unpack({ kind, power, shape: [count, rows, columns], box: [top, bottom, left, right], text }) {
  const letters = atob(text), bytes = new Uint8Array(letters.length), factor = 2 ** power;
  for (let i = 0; i < bytes.length; i++) bytes[i] = letters.charCodeAt(i);
  const stored = new { f4: Float32Array, f2: Uint16Array, u1: Uint8Array }[kind](bytes.buffer);
  let at = 0;
  return Array.from({ length: count }, () => {
    const plane = new Float64Array(rows * columns);
    for (let row = top; row < bottom; row++) {
      for (let i = row * columns + left; i < row * columns + right; i++, at++) {
        plane[i] = factor * (kind === "f2" ? HALVES[stored[at]] : stored[at]);
      }
    }
    return plane;
  });
}
const unpackRow = (stored) => stored && unpack(stored)[0];

function range(values) {
  let low = Infinity, high = -Infinity;
  for (let i = 0; i < values.length; i++) {
    if (!Number.isFinite(values[i])) continue;
    if (values[i] < low) low = values[i];
    if (values[i] > high) high = values[i];
  }
  return low <= high ? [low, high] : [0, 0];
}
const reach = (values) => Math.max(...range(values).map(Math.abs));

// The indices of the largest magnitudes, largest first. Zeros are left out.
function strongest(values, most) {
  let kept = [], least = 0;
  const trim = () => (kept = kept.sort((a, b) => Math.abs(values[b]) - Math.abs(values[a])).slice(0, most));
  for (let i = 0; i < values.length; i++) {
    if (Math.abs(values[i]) > least && kept.push(i) >= 2 * most) least = Math.abs(values[trim().at(-1)]);
  }
  return trim();
}

// As robust_limit in plots/grid.py, which cannot know what the reader will zoom to.
function robustLimit(maps) {
  const all = new Float64Array(maps.length * maps[0].length);
  maps.forEach((each, n) => all.set(each, n * each.length));
  const least = 1e-5 * reach(all), sizes = all.map(Math.abs).filter((x) => x > least && x < Infinity).sort().reverse();
  let left = 0.2 * sizes.reduce((a, b) => a + b, 0), heaviest = 0;
  while ((left -= sizes[heaviest]) > 0) heaviest++;
  return sizes[Math.min(Math.max(heaviest, 8), Math.floor(0.01 * sizes.length))] ?? 1;
}

function summed(planes) {
  const sums = new Float64Array(planes[0].length);
  for (const plane of planes) for (let i = 0; i < sums.length; i++) sums[i] += plane[i];
  return sums;
}

// A run is the entries from `first` up to `stop` along an axis, in cells of `size`.
const cellCount = (run) => Math.ceil((run.stop - run.first) / run.size);
const oneCell = (run) => ({ ...run, size: Math.max(1, run.stop - run.first) });
const cellLength = (run, k) => Math.min(run.size, run.stop - run.first - k * run.size);

// The sum over each cell of a plane that is so many columns wide.
function pooled(plane, width, down, across) {
  const columns = cellCount(across), sums = new Float64Array(cellCount(down) * columns);
  for (let row = down.first; row < down.stop; row++) {
    let cell = Math.floor((row - down.first) / down.size) * columns;
    for (let column = across.first; column < across.stop; cell++) {
      const stop = Math.min(column + across.size, across.stop);
      for (; column < stop; column++) sums[cell] += plane[row * width + column];
    }
  }
  return sums;
}

function averaged(plane, width, down, across) {
  const columns = cellCount(across);
  return pooled(plane, width, down, across).map(
    (sum, i) => sum / (cellLength(down, Math.floor(i / columns)) * cellLength(across, i % columns)),
  );
}

// Each cell's first entry, for classes and phases, which have no mean.
function thinned(plane, width, down, across) {
  const columns = cellCount(across);
  return new Float64Array(cellCount(down) * columns).map(
    (_, i) => plane[(down.first + Math.floor(i / columns) * down.size) * width + across.first + (i % columns) * across.size],
  );
}

const sumOver = (plane, width, down, across) => pooled(plane, width, oneCell(down), oneCell(across))[0] ?? 0;
