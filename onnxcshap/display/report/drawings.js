// What is painted in a panel: pictures, lines, contributions with their profiles, and marks.

const RED = "#c0303a", BLUE = "#2a71b2", MARK = "#00a04a", NO_COLOUR = [228, 228, 228];
const PALETTE = "332288 ee7733 44aa99 ddcc77 aa4499 88ccee 999933 cc6677 117733 882255 ffaabb 8c613c bbbbbb".split(" ");
const MAX_POINTS = 4000, MOST_OUTLINED = 400;

const rgbOf = (hex) => hex.match(/../g).map((pair) => parseInt(pair, 16));

// 255 colours between the stops, so that the middle one is exact.
function palette(stops) {
  const rgb = stops.split(" ").map(rgbOf);
  return Array.from({ length: 255 }, (_, i) => {
    const at = (i / 254) * (rgb.length - 1), k = Math.min(Math.floor(at), rgb.length - 2);
    return rgb[k].map((low, c) => Math.round(low + (at - k) * (rgb[k + 1][c] - low)));
  });
}
// Red and blue that fade to nothing, so that the input shows through.
const SIGNED = palette("12508fff 2a71b2c8 4393c378 f7f7f700 d6604d78 c0303ac8 930e26ff");
const CYCLIC = palette("e2d9e2 95b5c7 6276ba 592a8f 2f1436 741e4f b25652 cca389 e2d9e2");
const LOUDNESS = palette("000004 3b0f70 8c2981 de4968 fe9f6d fcfdbf");
const GREY = palette("000000 ffffff"), PALE = palette("999999 ffffff"), INKED = palette("ffffff b0b0b0");

const colour = (colours, [low, high], value) =>
  colours[Math.round(254 * clamp((value - low) / (high - low || 1), 0, 1))] ?? NO_COLOUR;
const css = ([r, g, b, alpha = 255]) => `rgb(${r} ${g} ${b} / ${alpha / 255})`;

function paintCells(panel, runs, colourOf) {
  const [rows, columns] = runs.map(cellCount), pixels = new ImageData(columns, rows);
  pixels.data.fill(255);
  for (let i = 0; i < rows * columns; i++) {
    const row = Math.floor(i / columns);
    pixels.data.set(colourOf(i), 4 * ((panel.isUpright ? rows - 1 - row : row) * columns + (i % columns)));
  }
  const sheet = Object.assign(document.createElement("canvas"), { width: columns, height: rows });
  sheet.getContext("2d").putImageData(pixels, 0, 0);
  // The last cell may be short, but is painted whole, and then cut.
  const spans = [panel.grid.rows, panel.grid.columns].map((axis, n) => {
    const low = edge(axis, runs[n].first);
    return [axis.key, [low, low + cellCount(runs[n]) * runs[n].size * axis.step]];
  });
  panel.pen.imageSmoothingEnabled = false;
  panel.clipped(panel.pen, () => panel.pen.drawImage(sheet, ...panel.rectangle(Object.fromEntries(spans))));
}

// The colour scale, above the panel's right end.
function colourKey({ pen, size }, colours, low, high) {
  const left = Math.round(size[0] - pen.measureText(high).width) - 68;
  colours.forEach((rgb, i) => i % 4 || Object.assign(pen, { fillStyle: css(rgb) }).fillRect(left + i / 4, 4, 1, 10));
  Object.assign(pen, { strokeStyle: RULE, lineWidth: 1 }).strokeRect(left - 0.5, 3.5, 65, 11);
  write(pen, low, left - 4, 9, "right");
  write(pen, high, size[0], 9, "right");
}

function addSwatches(panel, labels, colours = PALETTE) {
  const list = add(panel.figure, "p", { className: "swatches" });
  labels.forEach((textContent, n) => {
    add(list, "span", { textContent }).style.borderColor = `#${colours[Math.min(n, colours.length - 1)]}`;
  });
}

// A level has one plane with limits and a unit, three planes of colours, or a plane of classes.
function drawLevel(panel, level) {
  const runs = panel.cells(1), isPhase = level.unit === "rad";
  const pool = level.classes || isPhase ? thinned : averaged;
  const cells = level.planes.map((plane) => pool(plane, level.columns.length, ...runs));
  if (level.classes) paintCells(panel, runs, (i) => rgbOf(PALETTE[cells[0][i]]));
  else if (cells.length === 3) paintCells(panel, runs, (i) => [cells[0][i], cells[1][i], cells[2][i]]);
  else {
    const colours = isPhase ? CYCLIC : panel.isUpright ? LOUDNESS : GREY;
    paintCells(panel, runs, (i) => colour(colours, level.limits, cells[0][i]));
    const [low, high] = isPhase ? ["−π", "π"] : level.limits.map((x) => number(x));
    colourKey(panel, colours, low, high + (["dB", "rad"].includes(level.unit) ? ` ${level.unit}` : ""));
  }
  panel.frame();
}

// A signal with more points than the panel has pixels is drawn by its envelope.
function drawLines(panel, { planes, columns, unit, limits }) {
  const { pen } = panel, [, run] = panel.cells(1);
  const first = Math.max(run.first - run.size, 0), stop = Math.min(run.stop + run.size, columns.length);
  const [low, high] = planes.map((line) => range(line.subarray(first, stop))).reduce(joined);
  const margin = 0.05 * (high - low || Math.abs(high) || 1);
  const span = [(unit === "dB" && limits[0] < high ? Math.max(low, limits[0]) : low) - margin, high + margin];
  panel.clipped(pen, () => planes.forEach((line, n) => {
    pen.beginPath();
    for (let i = first; i < stop; i += run.size) {
      const x = panel.x(columns.start + (i + (run.size - 1) / 2) * columns.step);
      for (const value of range(line.subarray(i, i + run.size))) pen.lineTo(x, panel.y(value, span));
    }
    Object.assign(pen, { strokeStyle: planes.length > 1 ? `#${PALETTE[n]}cc` : INK, lineWidth: 1 }).stroke();
  }));
  panel.frame(span, unit);
}

// Red and blue steps from zero. `rectangle` places one, from its span and its value.
function drawSums(pen, axis, run, sums, rectangle) {
  sums.forEach((sum, k) => {
    const first = run.first + k * run.size;
    pen.fillStyle = sum > 0 ? RED : BLUE;
    pen.fillRect(...rectangle(spanOf(axis, { first, stop: first + run.size }), sum));
  });
}

// Such as "32 ms × 62.5 Hz". Empty where a cell is one feature.
function cellText(grid, runs) {
  const axes = axesOf(grid), sizes = runs.slice(-axes.length).map((run, n) => run.size * axes[n].step);
  if (axes.every((axis, n) => sizes[n] < 1.5 * axis.grain)) return "";
  const texts = axes.map((axis, n) => {
    const [unit, factor] = unitFor(axis, sizes[n]);
    return `${number(sizes[n] / factor)} ${unit}`.trim();
  });
  return ` per ${(axes[1]?.key === "time" ? texts.reverse() : texts).join(" × ")}`;
}

// `peers` share the scale, so that channels compare.
function drawSteps(panel, { values, peers, errors, unit }) {
  const { pen, grid: { columns } } = panel, runs = panel.cells(), run = runs[1];
  const spread = run.size === 1 && errors?.subarray(run.first, run.stop);
  const sums = pooled(values, columns.length, ...runs);
  let [low, high] = peers.map((each) => range(pooled(each, columns.length, ...runs))).reduce(joined, [0, 0]);
  const margin = (0.05 * (high - low) || 1) + (spread ? reach(spread) : 0), span = [low - margin, high + margin];
  const y = (value) => panel.y(value, span);
  panel.clipped(pen, () => {
    drawSums(pen, columns, run, sums, ([a, b], sum) => [panel.x(a), y(0), panel.x(b) - panel.x(a), y(sum) - y(0)]);
    pen.fillStyle = INK;
    pen.fillRect(panel.box.left, y(0) - 0.25, panel.box.width, 0.5);
    (spread || []).forEach((error, k) => {
      pen.fillRect(panel.x(columns.start + (run.first + k) * columns.step) - 0.4, y(sums[k] + error), 0.8, y(0) - y(2 * error));
    });
  });
  panel.frame(span, `contribution${unit && ` (${unit})`}${cellText(panel.grid, runs)}${spread ? " ± standard error" : ""}`);
}

// The sums of what is in view along each row, on its right, and along each column, beneath.
function drawProfiles(panel, values) {
  const { pen, box, grid: { rows, columns } } = panel, [down, across] = panel.cells(), [fineDown, fineAcross] = panel.cells(1);
  const left = box.left + box.width + GAP, top = box.top + box.height + GAP;
  const strips = [
    [rows, fineDown, pooled(values, columns.length, fineDown, oneCell(across)), [left, box.top, PROFILE, box.height]],
    [columns, fineAcross, pooled(values, columns.length, oneCell(down), fineAcross), [box.left, top, box.width, PROFILE]],
  ];
  for (const [axis, run, sums, strip] of strips) {
    const span = joined(range(sums), [0, 0]), at = (sum) => (PROFILE * (sum - span[0])) / (extent(span) || 1);
    pen.save();
    pen.beginPath();
    pen.rect(...strip);
    pen.clip();
    Object.assign(pen, { fillStyle: "#f6f8fa" }).fill();
    drawSums(pen, axis, run, sums, ([a, b], sum) => (axis === rows
      ? [left + at(0), panel.y(a), at(sum) - at(0), panel.y(b) - panel.y(a)]
      : [panel.x(a), top + PROFILE - at(0), panel.x(b) - panel.x(a), at(0) - at(sum)]));
    pen.restore();
    const peak = signed(-span[0] > span[1] ? span[0] : span[1], 2);
    if (axis === rows) write(pen, peak, left + PROFILE, top + 6, "right", FAINT);
    else write(pen, peak, box.left - 4, top + PROFILE / 2, "right", FAINT);
  }
}

// Contributions over a pale copy of the input. What is loud in decibels is dark, like ink.
function drawMap(panel, { values, peers, under, unit }) {
  const width = panel.grid.columns.length, fine = panel.cells(1), runs = panel.cells();
  const shades = under.planes.length === 3 ? averaged(summed(under.planes), width, ...fine) : averaged(under.planes[0], width, ...fine);
  const greys = under.unit === "dB" || panel.isUpright ? INKED : PALE, limits = under.planes.length === 3 ? [0, 765] : under.limits;
  paintCells(panel, fine, (i) => colour(greys, limits, shades[i]));
  const sums = pooled(values, width, ...runs), maps = peers.map((each) => (each === values ? sums : pooled(each, width, ...runs)));
  const limit = (panel.limit = robustLimit(maps)), isCut = maps.some((each) => reach(each) > limit);
  paintCells(panel, runs, (i) => colour(SIGNED, [-limit, limit], sums[i]));
  colourKey(panel, SIGNED, (isCut ? "≤" : "") + number(-limit, 2), `${isCut ? "≥" : ""}${number(limit, 2)} ${unit}`.trim());
  panel.figure.firstChild.textContent = panel.stage.getAttribute("aria-label") + cellText(panel.grid, runs);
  if (panel.below) drawProfiles(panel, values);
  panel.frame();
}

// The edges between entries that differ, as of a mask or of groups.
function edgesOf(panel, plane, grid = panel.grid, outside = 0) {
  const { rows, columns } = grid, [down, across] = runsIn(grid, state.zoom), path = new Path2D();
  const at = (r, c) => (r < 0 || c < 0 || r >= rows.length || c >= columns.length ? outside : plane[r * columns.length + c]);
  const x = (c) => panel.x(edge(columns, c));
  const y = (r) => (panel.isFlat ? panel.box.top + r * panel.box.height : panel.y(edge(rows, r)));
  for (let r = down.first - 1; r <= down.stop; r++) {
    for (let c = across.first - 1; c <= across.stop; c++) {
      for (const [dr, dc] of [[0, 1], [1, 0]]) {
        if (at(r, c) === at(r - dc, c - dr)) continue;
        path.moveTo(x(c), y(r));
        path.lineTo(x(c + dc), y(r + dr));
      }
    }
  }
  return path;
}

function drawGroups(panel, groups) {
  if (reach(groups) >= MOST_OUTLINED) return;
  const style = { strokeStyle: "#0007", lineWidth: 0.6 };
  panel.clipped(panel.pen, () => Object.assign(panel.pen, style).stroke(edgesOf(panel, groups)));
}

// What the target reads, on any panel that has its axes.
function drawTarget(panel, { region, mask, grid }) {
  const hasAxes = axesOf(panel.grid).map((axis) => axis.key).join() === axesOf(grid).map((axis) => axis.key).join();
  if (mask && hasAxes) panel.clipped(panel.pen, () => stroke(panel.pen, edgesOf(panel, mask, grid), MARK), 2);
  else if (touches(panel.grid, region)) panel.outline(panel.pen, region, MARK, panel.isFlat ? 1 : 9);
}

// Boxes, with their labels in the first of a few lanes that has room.
function drawAnnotations(panel, annotations, withLabels) {
  const { pen, box } = panel, lanes = [0, 0, 0];
  panel.clipped(pen, () => annotations.forEach(({ label, spans }) => {
    const [left, top, width, height] = panel.rectangle(spans, 2), start = Math.max(left, box.left);
    pen.setLineDash([4, 3]);
    Object.assign(pen, { strokeStyle: panel.isFlat || !withLabels ? FAINT : "#fff", lineWidth: 1 }).strokeRect(left, top, width, height);
    const lane = lanes.findIndex((end) => end <= start), room = pen.measureText(label).width + 6;
    if (!withLabels || lane < 0 || left + width < box.left) return;
    lanes[lane] = start + room;
    Object.assign(pen, { fillStyle: "#ffffffe0" }).fillRect(start + 1, box.top + 1 + 15 * lane, room, 14);
    write(pen, label, start + 4, box.top + 9 + 15 * lane);
  }));
}

// The strongest samples of a signal, I against Q. It calls `point` with the one under the pointer.
function addConstellation(parent, side, [real, imaginary], values, point) {
  const figure = add(parent, "figure", { id: "constellation" }), { left, top } = MARGIN;
  const drawn = (values.length <= MAX_POINTS ? [...values.keys()] : strongest(values, MAX_POINTS))
    .sort((a, b) => Math.abs(values[a]) - Math.abs(values[b]));
  const cut = drawn.length < values.length ? `, strongest ${drawn.length}` : "";
  add(figure, "figcaption", { textContent: `constellation${cut}` });
  const size = [left + side + MARGIN.right, top + side + MARGIN.bottom], pen = addCanvas(figure, ...size);
  const most = 1.1 * Math.max(reach(real), reach(imaginary)) || 1, limit = robustLimit([values]);
  const x = (value) => left + (side * (1 + value / most)) / 2, y = (value) => top + (side * (1 - value / most)) / 2;
  Object.assign(pen, { strokeStyle: RULE, lineWidth: 0.5 }).strokeRect(left, top, side, side);
  for (const i of drawn) {
    pen.beginPath();
    pen.arc(x(real[i]), y(imaginary[i]), drawn.length > 300 ? 2.5 : 4, 0, 2 * Math.PI);
    Object.assign(pen, { fillStyle: css(colour(SIGNED, [-limit, limit], values[i])) }).fill();
    pen.stroke();
  }
  for (const [value, text] of ticks([-most, most], 6)) {
    write(pen, text, x(value), top + side + 10, "center");
    write(pen, text, left - 5, y(value), "right");
  }
  write(pen, "I", x(0), top + side + 26, "center", FAINT);
  write(pen, "Q", 0, 9, "left", FAINT);
  colourKey({ pen, size }, SIGNED, number(-limit, 2), number(limit, 2));
  pen.canvas.onpointermove = ({ offsetX, offsetY }) => {
    const distance = (i) => Math.hypot(x(real[i]) - offsetX, y(imaginary[i]) - offsetY);
    if (drawn.length) point(drawn.reduce((a, b) => (distance(a) < distance(b) ? a : b)));
  };
}
