"use strict";
// Draws the JSON blocks that page.py writes. Users' text goes only into textContent and fillText.

const block = (id) => JSON.parse(document.getElementById(id).textContent);
const contents = block("contents");

const WIDTH = 412, HEIGHT = 326, DECIBELS = 80, ROWS_LISTED = 8, MAX_BARS = 24, MAX_POINTS = 4000;
const BOX = { left: 62, top: 8, width: 270, height: 290 };
const AXIS_NAMES = { iq: "time (samples)", spectrum: "frequency bin", series: "position" };

// 255 colours between the stops, so that the middle one is exact.
function palette(stops) {
  const rgb = stops.split(" ").map((s) => s.match(/../g).map((pair) => parseInt(pair, 16)));
  return Array.from({ length: 255 }, (_, i) => {
    const at = (i / 254) * (rgb.length - 1), k = Math.min(Math.floor(at), rgb.length - 2);
    return rgb[k].map((low, c) => Math.round(low + (at - k) * (rgb[k + 1][c] - low)));
  });
}
const SIGNED = palette("053061 2166ac 4393c3 92c5de d1e5f0 f7f7f7 fddbc7 f4a582 d6604d b2182b 67001f");
const CYCLIC = palette("e2d9e2 95b5c7 6276ba 592a8f 2f1436 741e4f b25652 cca389 e2d9e2");
const LEVELS = palette("00224e 434e6c 7d7c78 bcae6c fee838");
const GREY = palette("000000 ffffff");

const colour = (scale, value) => scale.colours[
  Math.round(254 * Math.min(1, Math.max(0, (value - scale.low) / (scale.high - scale.low || 1))))
] ?? [255, 255, 255];
const paint = (scale, value) => `rgb(${colour(scale, value)})`;
const number = (x) => {
  const rounded = Number(x.toPrecision(3)), size = Math.abs(rounded);
  return size && (size < 1e-3 || size >= 1e6) ? rounded.toExponential() : String(rounded);
};
const signed = (x) => (x > 0 ? "+" : "") + number(x);

function range(values) {
  let low = Infinity, high = -Infinity;
  for (const value of values) {
    if (value < low) low = value;
    if (value > high) high = value;
  }
  return [low, high];
}
const reach = (values) => Math.max(...range(values).map(Math.abs));

// The indices of the largest magnitudes, largest first. Zeros are left out.
function strongest(values, most) {
  const sizes = values.map(Math.abs), least = sizes.slice().sort().at(-most) ?? 0, found = [];
  sizes.forEach((size, i) => size >= least && size > 0 && found.push(i));
  return found.sort((a, b) => sizes[b] - sizes[a]).slice(0, most);
}

const HALVES = Float64Array.from({ length: 65536 }, (_, bits) => {
  const exponent = (bits >> 10) & 31, fraction = (bits & 1023) / 1024;
  const size = exponent === 31 ? NaN : exponent ? (1 + fraction) * 2 ** (exponent - 15) : fraction * 2 ** -14;
  return bits >> 15 ? -size : size;
});

function unpack([factor, text], length) {
  const bytes = atob(text), values = new Float64Array(length);
  for (let i = 0; i < bytes.length / 2; i++) {
    values[i] = factor * HALVES[bytes.charCodeAt(2 * i) | (bytes.charCodeAt(2 * i + 1) << 8)];
  }
  return values;
}

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

document.title = add(document.body, "h1", { textContent: contents.title }).textContent;
for (const textContent of contents.notes) add(document.body, "p", { className: "note", textContent });
const controls = add(document.body, "div", { className: "controls" });
const pick = Object.fromEntries(["sample", "target", "input", "channel", "quantity"].map((id) => [
  id, add(add(controls, "label", { textContent: id }), "select", { id, onchange: show }),
]));
const totals = add(document.body, "p", { id: "totals" });
const trust = add(document.body, "p", { id: "trust" });
const readout = add(document.body, "p", { id: "readout" });
const panels = add(document.body, "div", { className: "panels" });
const tables = add(document.body, "div", { className: "tables" });
let marks = [], describe;

// Fills a list, keeps its choice if it can, and returns that choice.
function offer(select, names, always = false) {
  const chosen = Math.max(0, select.selectedIndex);
  select.replaceChildren();
  for (const textContent of names) add(select, "option", { textContent });
  select.parentNode.hidden = names.length < 2 && !always;
  return (select.selectedIndex = chosen < names.length ? chosen : 0);
}

// `find` turns a point into a feature's index, and `place` does the reverse.
function panel(title, find, place) {
  const figure = add(panels, "figure");
  add(figure, "figcaption", { textContent: title });
  const stage = add(figure, "div", { className: "stage" }), ratio = Math.ceil(devicePixelRatio);
  const canvas = add(stage, "canvas", { width: WIDTH * ratio, height: HEIGHT * ratio, ariaLabel: title });
  canvas.style.width = `${WIDTH}px`;
  marks.push({ mark: add(stage, "div", { className: "mark", hidden: true }), place });
  canvas.onpointermove = canvas.onpointerdown = (event) => point(find(event.offsetX, event.offsetY));
  const pen = canvas.getContext("2d");
  pen.scale(ratio, ratio);
  Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle" });
  return pen;
}

function point(index) {
  if (index === undefined) return;
  readout.textContent = describe(index);
  for (const { mark, place } of marks) {
    const at = place(index);
    mark.hidden = !at;
    if (at) Object.assign(mark.style, { left: `${at[0]}px`, top: `${at[1]}px` });
  }
}

function write(pen, text, x, y, textAlign, upright = false, room = undefined) {
  pen.save();
  Object.assign(pen, { textAlign, fillStyle: "#1c2128" }).translate(x, y);
  if (upright) pen.rotate(-Math.PI / 2);
  pen.fillText(text, 0, 0, room);
  pen.restore();
}

// Draws a box with the values at its ends, across and then upwards.
function frame(pen, box, across, upwards, xName = "", yName = "") {
  const bottom = box.top + box.height, middle = box.top + box.height / 2;
  pen.strokeStyle = "#8c959f";
  pen.strokeRect(box.left - 0.5, box.top - 0.5, box.width + 1, box.height + 1);
  across.forEach((x, end) => write(pen, x, box.left + end * box.width, bottom + 11, end ? "right" : "left"));
  upwards.forEach((y, end) => write(pen, y, box.left - 4, end ? box.top + 4 : bottom - 4, "right"));
  write(pen, xName, box.left + box.width / 2, bottom + 18, "center");
  write(pen, yName, box.left - 16, middle, "center", true);
}

function legend(pen, box, scale) {
  const left = box.left + box.width + 8, step = box.height / 255;
  scale.colours.forEach((rgb, i) => {
    pen.fillStyle = `rgb(${rgb})`;
    pen.fillRect(left, box.top + (254 - i) * step, 10, step + 1);
  });
  [scale.high, (scale.high + scale.low) / 2, scale.low].forEach((value, i) =>
    write(pen, number(value), left + 13, box.top + 4 + (i * (box.height - 8)) / 2, "left"));
}

const within = (share, count) => (share >= 0 && share < 1 ? Math.floor(share * count) : undefined);

function image(title, values, input, scale, keepsPeaks = false) {
  const [, rows, columns] = input.planes, rising = input.kind === "spectrogram", box = { ...BOX };
  if (!rising && Math.max(rows / columns, columns / rows) <= 3) {
    const zoom = Math.min(BOX.width / columns, BOX.height / rows);
    Object.assign(box, { width: Math.round(zoom * columns), height: Math.round(zoom * rows) });
  }
  const width = Math.min(columns, box.width), height = Math.min(rows, box.height);
  // Where features share a pixel it shows, and hovers as, the first or the strongest of them.
  const shown = new Int32Array(width * height).fill(-1);
  for (let row = 0, i = 0; row < rows; row++) {
    const start = Math.floor(((rising ? rows - 1 - row : row) * height) / rows) * width;
    for (let column = 0; column < columns; column++, i++) {
      const pixel = start + Math.floor((column * width) / columns), other = shown[pixel];
      if (other < 0 || (keepsPeaks && Math.abs(values[i]) > Math.abs(values[other]))) shown[pixel] = i;
    }
  }
  const pen = panel(
    title,
    (x, y) => shown[within((y - box.top) / box.height, height) * width + within((x - box.left) / box.width, width)],
    (i) => {
      const down = (Math.floor(i / columns) + 0.5) / rows;
      return [box.left + (((i % columns) + 0.5) / columns) * box.width, box.top + (rising ? 1 - down : down) * box.height];
    },
  );
  const pixels = new ImageData(width, height), sheet = new OffscreenCanvas(width, height);
  pixels.data.fill(255);
  shown.forEach((i, pixel) => pixels.data.set(colour(scale, values[i]), 4 * pixel));
  sheet.getContext("2d").putImageData(pixels, 0, 0);
  pen.imageSmoothingEnabled = false;
  pen.drawImage(sheet, box.left, box.top, box.width, box.height);
  const names = rising ? ["frame", "frequency bin"] : ["column", "row"];
  frame(pen, box, [0, columns - 1], rising ? [0, rows - 1] : [rows - 1, 0], ...names);
  legend(pen, box, scale);
}

// Lines for an input, or stems from zero for contributions, which come with a scale.
function series(title, lines, input, unit, scale) {
  const count = lines[0].length, box = { ...BOX, width: BOX.width + 50 };
  const [low, high] = scale ? [scale.low, scale.high] : range(lines.flatMap(range));
  const x = (i) => box.left + ((i + 0.5) / count) * box.width;
  const y = (value) => box.top + box.height * (0.98 - (0.96 * (value - low)) / (high - low || 1));
  const runs = Math.min(count, box.width), start = (run) => Math.ceil((run * count) / runs);
  const run = (values, k) => values.subarray(start(k), start(k + 1));
  const find = (at) => {
    const k = within((at - box.left) / box.width, runs);
    return k === undefined ? k : start(k) + (strongest(run(lines[0], k), 1)[0] ?? 0);
  };
  const pen = panel(title, find, (i) => [x(i), y(lines[0][i])]);
  lines.forEach((values, line) => {
    pen.beginPath();
    for (let k = 0; k < runs; k++) {
      for (const value of range(run(values, k))) {
        if (!scale) pen.lineTo(x(start(k)), y(value));
        else {
          const width = Math.max(1, (0.8 * box.width) / runs);
          pen.fillStyle = paint(scale, 0.8 * Math.sign(value) * high);
          pen.fillRect(x(start(k)) - width / 2, y(0), width, y(value) - y(0));
        }
      }
    }
    pen.strokeStyle = ["#0072b2", "#e69f00cc"][line];
    pen.stroke();
  });
  frame(pen, box, [0, count - 1], [low, high].map(number), AXIS_NAMES[input.kind], unit);
}

function constellation(real, imaginary, values, scale) {
  const box = { ...BOX, height: BOX.width }, limit = 1.1 * Math.max(reach(real), reach(imaginary)) || 1;
  const place = (i) => [
    box.left + (box.width * (1 + real[i] / limit)) / 2, box.top + (box.height * (1 - imaginary[i] / limit)) / 2,
  ];
  const all = values.length <= MAX_POINTS;
  const drawn = all ? [...values.keys()] : strongest(values, MAX_POINTS);
  drawn.sort((a, b) => Math.abs(values[a]) - Math.abs(values[b]));
  const distance = (i, x, y) => Math.hypot(place(i)[0] - x, place(i)[1] - y);
  const find = (x, y) => drawn.reduce((a, b) => (distance(a, x, y) < distance(b, x, y) ? a : b), drawn[0]);
  const pen = panel(`constellation, ${all ? "by contribution" : `strongest ${MAX_POINTS}`}`, find, place);
  Object.assign(pen, { strokeStyle: "#8c959f", lineWidth: 0.5 });
  for (const i of drawn) {
    pen.beginPath();
    pen.arc(...place(i), drawn.length > 300 ? 2.5 : 4, 0, 2 * Math.PI);
    pen.fillStyle = paint(scale, values[i]);
    pen.fill();
    pen.stroke();
  }
  const ends = [-limit, limit].map(number);
  frame(pen, box, ends, ends, "I", "Q");
  legend(pen, box, scale);
}

function bars(title, values, name, scale) {
  const drawn = values.length <= MAX_BARS ? [...values.keys()] : strongest(values, MAX_BARS);
  const box = { ...BOX, left: 130, width: 240 }, step = box.height / drawn.length;
  const x = (value) => box.left + (box.width * (1 + value / scale.high)) / 2;
  const y = (i) => box.top + (drawn.indexOf(i) + 0.5) * step;
  const find = (_, at) => drawn[within((at - box.top) / box.height, drawn.length)];
  const pen = panel(title, find, (i) => drawn.includes(i) && [x(values[i]), y(i)]);
  pen.strokeStyle = "#8c959f";
  for (const i of drawn) {
    const bar = [x(0), y(i) - 0.4 * step, x(values[i]) - x(0), 0.8 * step];
    pen.fillStyle = paint(scale, values[i]);
    pen.fillRect(...bar);
    pen.strokeRect(...bar);
    write(pen, name(i), box.left - 6, y(i), "right", false, box.left - 8);
  }
  frame(pen, box, [scale.low, scale.high].map(number), [], "contribution");
}

function table(caption, values, name, onhover) {
  const element = add(tables, "table");
  add(element, "caption", { textContent: caption });
  for (const i of strongest(values, ROWS_LISTED)) {
    const row = add(element, "tr", { onpointerenter: () => onhover?.(i) });
    for (const textContent of [name(i), signed(values[i])]) add(row, "td", { textContent });
  }
}

// The index into the explanation's own array. A sum of channels has ":" for their axes.
function indexLabel(input, channel, i) {
  const size = input.planes[1] * input.planes[2], index = [];
  let rest = (channel ?? 0) * size + i, passed = 1;
  for (const axis of [...input.order].reverse()) {
    const length = input.shape[axis];
    index[axis] = channel === null && passed >= size && length > 1 ? ":" : rest % length;
    [rest, passed] = [Math.floor(rest / length), passed * length];
  }
  return `${input.name}[${index}]`;
}

function drawInput(input, real, imaginary, isNorm) {
  const hasPhase = Boolean(imaginary?.some(Boolean));
  let level = hasPhase ? real.map((x, i) => Math.hypot(x, imaginary[i])) : real;
  let unit = hasPhase ? "magnitude" : isNorm ? "norm" : "value";
  if (input.decibels) {
    const floor = (reach(level) || 1) * 10 ** (-DECIBELS / 20);
    [level, unit] = [level.map((x) => 20 * Math.log10(Math.max(Math.abs(x), floor))), "magnitude (dB)"];
  }
  if (input.kind === "spectrum") series("input", [level], input, unit);
  else if (input.kind in AXIS_NAMES) {
    series(hasPhase ? "input: I (blue), Q (orange)" : "input", hasPhase ? [real, imaginary] : [real], input, hasPhase ? "amplitude" : unit);
  } else if (input.kind !== "bars") {
    const [low, high] = range(level);
    image(`input ${unit}`, level, input, { low, high, colours: input.decibels ? LEVELS : GREY });
    if (!hasPhase) return;
    const phase = real.map((x, i) => (x || imaginary[i] ? Math.atan2(imaginary[i], x) : NaN));
    image("input phase (rad)", phase, input, { low: -Math.PI, high: Math.PI, colours: CYCLIC });
  }
}

function show() {
  const sample = block(`sample${pick.sample.selectedIndex}`);
  const column = offer(pick.target, sample.targets.map((target) => target.name), true);
  const input = contents.inputs[pick.input.selectedIndex], stored = sample.inputs[pick.input.selectedIndex];
  const [count, rows, columns] = input.planes, size = rows * columns;
  const labels = Array.from({ length: count }, (_, k) => input.labels?.[k] ?? `channel ${k}`);
  const chosen = offer(pick.channel, count > 1 ? [`sum of ${count} channels`, ...labels] : labels);
  const channel = count > 1 ? (chosen ? chosen - 1 : null) : 0;
  const plane = (all, k) => all.subarray(k * size, (k + 1) * size);
  const summed = (all, term) => all.reduce((sums, x, i) => ((sums[i % size] += term(x)), sums), new Float64Array(size));

  const all = unpack(stored.values[column][pick.quantity.selectedIndex], count * size);
  const parts = stored.data.map((part) => unpack(part, count * size));
  const values = channel === null ? summed(all, (x) => x) : plane(all, channel);
  const [real, imaginary] = channel === null
    ? [summed(parts[0].map((x, i) => Math.hypot(x, parts[1]?.[i] ?? 0)), (x) => x * x).map(Math.sqrt)]
    : parts.map((part) => plane(part, channel));
  // Channels share a scale, so that they compare.
  const limit = reach(channel === null ? values : all) || 1;
  const scale = { low: -limit, high: limit, colours: SIGNED }, quantity = pick.quantity.value;
  const name = (i) => (input.kind === "bars" && input.labels?.[i]) || indexLabel(input, channel, i);

  describe = (i) => {
    const value = imaginary
      ? `${number(real[i])}${imaginary[i] < 0 ? "" : "+"}${number(imaginary[i])}j, ` +
        `magnitude ${number(Math.hypot(real[i], imaginary[i]))}, phase ${number(Math.atan2(imaginary[i], real[i]))}`
      : number(real[i]);
    return `${name(i)}: ${quantity} ${signed(values[i])}; input ${channel === null ? "norm " : ""}${value}`;
  };
  totals.textContent = sample.targets[column].totals;
  trust.textContent = sample.targets[column].trust;
  readout.textContent = "Hover for values. Red raises the output and blue lowers it.";
  marks = [];
  panels.replaceChildren();
  tables.replaceChildren();
  drawInput(input, real, imaginary, channel === null);
  if (input.kind === "bars") bars(quantity, values, name, scale);
  else if (input.kind in AXIS_NAMES) series(quantity, [values], input, "contribution", scale);
  else image(quantity, values, input, scale, true);
  if (input.kind === "iq" && imaginary) constellation(real, imaginary, values, scale);

  table("largest features", values, name, point);
  if (count > 1) {
    const sums = Float64Array.from(labels, (_, k) => plane(all, k).reduce((a, b) => a + b));
    table("largest channels", sums, (k) => labels[k]);
  }
  sample.targets[column].groups.forEach((part, k, { length }) => {
    const caption = `largest groups${length > 1 ? [", real part", ", imaginary part"][k] : ""}`;
    table(caption, unpack(part, contents.groups.length), (i) => contents.groups[i]);
  });
}

offer(pick.sample, contents.samples, true);
offer(pick.input, contents.inputs.map((input) => input.name));
offer(pick.quantity, contents.quantities);
show();
