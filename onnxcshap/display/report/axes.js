// Axes in their own units. A span is [low, high]; a region has a span for each key of some axes.

const FEWEST_SHOWN = 4;

const clamp = (x, low, high) => Math.min(Math.max(x, low), high);
const extent = ([low, high]) => high - low;
const middle = ([low, high]) => (low + high) / 2;
const joined = (a, b) => [Math.min(a[0], b[0]), Math.max(a[1], b[1])];
const edge = (axis, index) => Math.min(axis.start + (index - 0.5) * axis.step, axis.ends[1]);
const indexAt = (axis, x) => (x - axis.start) / axis.step + 0.5;
const spanOf = (axis, run) => [edge(axis, run.first), edge(axis, run.stop)];

// The entries whose centres a span holds. Without one, all.
function runIn(axis, span) {
  const [first, stop] = (span ?? [-Infinity, Infinity]).map((x) =>
    clamp(Math.ceil(indexAt(axis, x) - 0.5 - 1e-6), 0, axis.length));
  const isToEnd = span?.[1] >= axis.ends[1] && span[0] < axis.ends[1]; // the last cell may be short
  return { first: isToEnd ? Math.min(first, axis.length - 1) : first, stop: isToEnd ? axis.length : stop, size: 1 };
}

function roundUp(x) {
  const decade = 10 ** Math.floor(Math.log10(x));
  return decade * [1, 2, 5, 10].find((n) => n * decade >= x * (1 - 1e-9));
}

// About `most` whole cells that cover a span. Long spans of time are round.
function cellsIn(axis, span, most) {
  const least = Math.max(1, Math.ceil(extent(span) / axis.step / most - 1e-9));
  const size = axis.key === "time" && least >= 8 ? Math.round(roundUp(least * axis.step) / axis.step) : least;
  const first = clamp(Math.floor(indexAt(axis, span[0]) + 1e-6), 0, axis.length - 1);
  const stop = Math.max(first + 1, Math.ceil(indexAt(axis, span[1]) - 1e-6));
  return { first: first - (first % size), stop: Math.min(axis.length, size * Math.ceil(stop / size)), size };
}

// A span of this width around a point, moved inside the whole.
function fitted(centre, width, whole) {
  width = Math.min(width, extent(whole));
  const low = clamp(centre - width / 2, whole[0], whole[1] - width);
  return [low, low + width];
}

// Round values in a span, each with its text.
function ticks([low, high], most, factor = 1, isWhole = false) {
  const step = Math.max(roundUp((high - low) / factor / Math.max(most, 2) || 1), isWhole ? 1 : 0), found = [];
  for (let k = Math.ceil(low / factor / step); k * step * factor <= high && found.length < 50; k++) {
    found.push([k * step * factor, number(k * step, 12)]);
  }
  return found;
}
const hasWholeTicks = (axis) => !axis.unit || (axis.factor === 1 && axis.grain >= 1);
const ticksOf = (axis, span, most) => ticks(span, most, axis.factor, hasWholeTicks(axis));

// 125 Hz reads better than 0.125 kHz, and 16 ms than 0.016 s.
const unitFor = (axis, size) =>
  (size < axis.factor * (axis.key === "time" ? 0.1 : 1) ? axis.finer : [axis.unit, axis.factor]);

// Such as "2.4–2.6 s" or "row 3": the centres of the first and the last entry, as targets name them.
function spanText(axis, run) {
  const [unit, factor] = unitFor(axis, reach(spanOf(axis, run)));
  const digits = clamp(Math.ceil(Math.log10(factor / axis.grain) + 0.5), 0, 15);
  const [low, high] = spanOf(axis, run).map((x, end) =>
    number(Number(((x + (0.5 - end) * axis.grain) / factor).toFixed(digits)), 15));
  const isOne = extent(spanOf(axis, run)) < 1.5 * axis.grain;
  const text = isOne ? low : `${low}${low.startsWith("−") ? " to " : "–"}${high}`;
  return unit ? `${text} ${unit}` : `${axis.title} ${text}`;
}

const runsIn = (grid, region) => [grid.rows, grid.columns].map((axis) => runIn(axis, region[axis.key]));
const axesOf = (grid) => (grid.rows.length > 1 ? [grid.rows, grid.columns] : [grid.columns]);
const touches = (grid, region) => axesOf(grid).some((axis) => region?.[axis.key]);

function regionText(grid, region) {
  const named = axesOf(grid).filter((axis) => region[axis.key]);
  if (named[1]?.key === "time") named.reverse();
  return named.map((axis) => spanText(axis, runIn(axis, region[axis.key]))).join(", ");
}

function regionOf(grid, down, across) {
  const region = { [grid.columns.key]: spanOf(grid.columns, across) };
  if (grid.rows.length > 1) region[grid.rows.key] = spanOf(grid.rows, down);
  return region;
}

function featureRegion(grid, i) {
  const [row, column] = [Math.floor(i / grid.columns.length), i % grid.columns.length];
  return regionOf(grid, { first: row, stop: row + 1 }, { first: column, stop: column + 1 });
}
