// A pair of axes that can be pointed at, dragged over and zoomed, by pointer or by keys.
// Users' text goes only into textContent and fillText.

const INK = "#1c2128", RULE = "#8c959f", FAINT = "#57606a";
const MARGIN = { left: 50, top: 24, right: 8, bottom: 34 }, PROFILE = 46, GAP = 6;
const CELL_PIXELS = 3; // smaller features are summed into cells

// What all panels share: the regions that are shown, under the cursor and selected.
const state = { zoom: {}, wholes: {}, cursor: null, anchor: null, selection: null, panels: [], active: null, summedKeys: [] };

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function write(pen, text, x, y, textAlign = "left", fillStyle = INK) {
  Object.assign(pen, { textAlign, fillStyle }).fillText(text, x, y);
}

// A line that shows on any colour.
function stroke(pen, path, colour, width = 1.5) {
  for (const [strokeStyle, lineWidth] of [["#fff", width + 2], [colour, width]]) {
    Object.assign(pen, { strokeStyle, lineWidth }).stroke(path);
  }
}

function addCanvas(stage, width, height) {
  const ratio = Math.ceil(devicePixelRatio);
  const canvas = add(stage, "canvas", { width: width * ratio, height: height * ratio });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const pen = canvas.getContext("2d");
  pen.scale(ratio, ratio);
  return Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle" });
}

const shown = (axis) => state.zoom[axis.key] ?? state.wholes[axis.key];

class Panel {
  // `grid` has its axes, `draw` paints it, and `describe` says what it has in a region.
  constructor(parent, { id, title, grid, size: [width, height], draw, describe, isUpright, hasProfiles, isSquare }) {
    Object.assign(this, { grid, draw, describe, isUpright, isSquare, box: { ...MARGIN, width, height } });
    const room = hasProfiles ? PROFILE + GAP : 0;
    this.below = room;
    this.size = [MARGIN.left + width + MARGIN.right + room, MARGIN.top + height + room + MARGIN.bottom];
    this.figure = add(parent, "figure", { id });
    this.figure.style.width = `${this.size[0]}px`;
    add(this.figure, "figcaption", { textContent: title, title });
    this.stage = add(this.figure, "div", { className: "stage", tabIndex: 0 });
    for (const [name, value] of [["role", "application"], ["aria-label", title], ["aria-describedby", "help"]]) {
      this.stage.setAttribute(name, value);
    }
    [this.pen, this.top] = [0, 1].map(() => addCanvas(this.stage, ...this.size));
    for (const { key, ends } of axesOf(grid)) state.wholes[key] = joined(state.wholes[key] ?? ends, ends);
    state.panels.push(this);
    this.listen();
  }

  get isFlat() { return this.grid.rows.length === 1; }

  x(value) {
    const span = shown(this.grid.columns);
    return this.box.left + (this.box.width * (value - span[0])) / extent(span);
  }

  y(value, span = shown(this.grid.rows)) {
    const share = (value - span[0]) / extent(span);
    return this.box.top + this.box.height * (this.isUpright || this.isFlat ? 1 - share : share);
  }

  // The runs that are in view, down and across, in cells of at least so many pixels.
  cells(pixels = CELL_PIXELS) {
    const { rows, columns } = this.grid, across = cellsIn(columns, shown(columns), this.box.width / pixels);
    return [this.isFlat ? runIn(rows) : cellsIn(rows, shown(rows), this.box.height / pixels), across];
  }

  // The left, top, width and height of a region. One too small to see grows to `least`.
  rectangle(region, least = 0) {
    const { rows, columns } = this.grid, { left, top, width, height } = this.box;
    const xs = region[columns.key]?.map((x) => this.x(x)) ?? [left, left + width];
    const ys = (!this.isFlat && region[rows.key]?.map((y) => this.y(y))) || [top, top + height];
    const [w, h] = [xs, ys].map((ends) => Math.max(Math.abs(extent(ends)), least));
    return [middle(xs) - w / 2, middle(ys) - h / 2, w, h];
  }

  outline(pen, region, colour, least, width) {
    const path = new Path2D();
    path.rect(...this.rectangle(region, least));
    this.clipped(pen, () => stroke(pen, path, colour, width), 2);
  }

  clipped(pen, draw, more = 0) {
    pen.save();
    pen.beginPath();
    pen.rect(this.box.left - more, this.box.top - more, this.box.width + 2 * more, this.box.height + 2 * more);
    pen.clip();
    draw();
    pen.restore();
  }

  // A flat panel passes the span and the title of its values.
  frame(span, title) {
    const { pen, box, grid: { rows, columns } } = this, bottom = box.top + box.height + this.below;
    Object.assign(pen, { strokeStyle: RULE, lineWidth: 1 });
    pen.strokeRect(box.left - 0.5, box.top - 0.5, box.width + 1, box.height + 1);
    const widest = Math.max(...ticksOf(columns, shown(columns), 12).map(([, text]) => pen.measureText(text).width), 0);
    for (const [value, text] of ticksOf(columns, shown(columns), box.width / Math.max(widest + 14, 44))) {
      const half = pen.measureText(text).width / 2;
      write(pen, text, Math.min(this.x(value), this.size[0] - half), bottom + 12, "center");
      pen.fillRect(this.x(value) - 0.5, bottom + 1, 1, 4);
    }
    write(pen, columns.title, box.left + box.width / 2, bottom + 26, "center", FAINT);
    const most = box.height / 24;
    for (const [value, text] of this.isFlat ? ticks(span, most) : ticksOf(rows, shown(rows), most)) {
      Object.assign(pen, { textAlign: "right", fillStyle: INK });
      pen.fillText(text, box.left - 7, this.y(value, span), box.left - 8);
      pen.fillRect(box.left - 5, this.y(value, span) - 0.5, 4, 1);
    }
    write(pen, title ?? rows.title, 0, 9, "left", FAINT);
  }

  redraw() {
    this.pen.clearRect(0, 0, ...this.size);
    this.draw(this);
  }

  drawPointers() {
    this.top.clearRect(0, 0, ...this.size);
    if (touches(this.grid, state.selection)) {
      this.top.fillStyle = this.isFlat ? "#ffd40033" : "#0000"; // a tint would falsify a picture's colours
      this.clipped(this.top, () => this.top.fillRect(...this.rectangle(state.selection)));
      this.outline(this.top, state.selection, "#b87700", 2, 2);
    }
    if (touches(this.grid, state.cursor)) this.outline(this.top, state.cursor, "#000", this.isFlat ? 1 : 7, 1);
  }

  // The cell at a point, given as a coordinate for each key, or so many cells from it.
  cellAt(point, steps = [0, 0]) {
    const runs = this.cells().map(({ size }, n) => {
      const axis = [this.grid.rows, this.grid.columns][n];
      const cell = Math.floor(indexAt(axis, point[axis.key] ?? axis.start) / size) + steps[n];
      const first = size * clamp(cell, 0, Math.ceil(axis.length / size) - 1);
      return { first, stop: Math.min(first + size, axis.length) };
    });
    return regionOf(this.grid, ...runs);
  }

  pointOf(event) {
    const { left, top } = this.stage.getBoundingClientRect(), point = {};
    const down = (event.clientY - top - this.box.top) / this.box.height;
    const shares = [(event.clientX - left - this.box.left) / this.box.width, this.isUpright ? 1 - down : down];
    axesOf(this.grid).reverse().forEach((axis, n) => {
      point[axis.key] = shown(axis)[0] + clamp(shares[n], 1e-4, 1 - 1e-4) * extent(shown(axis));
    });
    return point;
  }

  // The middle of the cursor if that is in view, and else of the view.
  centre() {
    return Object.fromEntries(axesOf(this.grid).map((axis) => {
      const [low, high] = shown(axis), own = state.cursor?.[axis.key];
      return [axis.key, own && own[1] > low && own[0] < high ? middle(own) : middle([low, high])];
    }));
  }

  // A region needs no span for an axis that stays as it is.
  zoomTo(region) {
    const axes = axesOf(this.grid), spans = axes.map((axis) => region[axis.key] ?? shown(axis));
    let shares = axes.map((axis, n) => Math.max(extent(spans[n]), FEWEST_SHOWN * axis.step) / extent(state.wholes[axis.key]));
    if (this.isSquare) shares = shares.map(() => Math.max(...shares));
    axes.forEach(({ key }, n) => {
      state.zoom[key] = fitted(middle(spans[n]), shares[n] * extent(state.wholes[key]), state.wholes[key]);
    });
    redraw();
  }

  // The point stays where it is on the screen. A spectrogram keeps its band while time can zoom.
  zoomBy(factor, point = this.centre()) {
    const axes = this.isSquare || factor > 1 ? axesOf(this.grid) : [this.grid.columns];
    if (axes.some((axis) => factor < 1 && extent(shown(axis)) <= 1.001 * FEWEST_SHOWN * axis.step)) return;
    const scaled = (axis) => shown(axis).map((x) => point[axis.key] + (x - point[axis.key]) * factor);
    this.zoomTo(Object.fromEntries(axes.map((axis) => [axis.key, scaled(axis)])));
  }

  shiftBy(distance) {
    const moved = (axis) => [axis.key, shown(axis).map((x) => x + distance(axis))];
    if (axesOf(this.grid).some(distance)) this.zoomTo(Object.fromEntries(axesOf(this.grid).map(moved)));
  }

  moveTo(cell, isSelecting) {
    Object.assign(state, { cursor: cell, active: this });
    if (isSelecting) {
      // A waveform's contributions have no frequency, so on its spectrogram only time is selected.
      const summed = Object.entries(cell).filter(([key]) => state.summedKeys.includes(key));
      const both = (summed.length ? summed : Object.entries(cell)).map(([key, span]) => [key, joined(span, state.anchor[key] ?? span)]);
      state.selection = Object.fromEntries(both);
    }
    refresh();
  }

  step(steps, isSelecting) {
    const from = this.centre();
    state.anchor = isSelecting ? (state.anchor ?? this.cellAt(from)) : null;
    const cell = this.cellAt(from, steps);
    this.shiftBy((axis) => {
      const [low, high] = cell[axis.key], [first, last] = shown(axis), slack = 1e-6 * axis.step;
      return low < first - slack ? low - first : high > last + slack ? high - last : 0;
    });
    this.moveTo(cell, isSelecting);
  }

  listen() {
    let drag = null;
    const { stage } = this;
    stage.onpointerdown = (event) => {
      if (event.button) return;
      stage.setPointerCapture(event.pointerId);
      drag = { from: this.pointOf(event), x: event.clientX, y: event.clientY, pans: event.shiftKey, before: state.selection };
      state.anchor = this.cellAt(drag.from);
      this.moveTo(state.anchor, false);
    };
    stage.onmousedown = (event) => {
      event.preventDefault(); // a plain focus would scroll the panel into view, from under the pointer
      stage.focus({ preventScroll: true, focusVisible: false });
    };
    stage.onpointermove = (event) => {
      const point = this.pointOf(event);
      if (drag) drag.hasMoved ||= Math.hypot(event.clientX - drag.x, event.clientY - drag.y) > 3;
      if (drag?.pans) this.shiftBy((axis) => drag.from[axis.key] - point[axis.key]);
      else this.moveTo(this.cellAt(point), drag?.hasMoved);
    };
    stage.onpointerup = stage.onpointercancel = (event) => {
      if (event.type === "pointercancel" && drag) state.selection = drag.before; // a finger that scrolls
      else if (drag && !drag.hasMoved) state.selection = null;
      drag = state.anchor = null;
      refresh();
    };
    stage.addEventListener("wheel", (event) => {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      this.zoomBy(Math.exp(clamp(event.deltaY / 100, -0.4, 0.4)), this.pointOf(event));
    }, { passive: false });
    stage.onfocus = () => drag || this.moveTo(this.cellAt(this.centre()), false);
    stage.onkeydown = (event) => {
      const up = this.isUpright ? 1 : -1;
      const steps = {
        ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [up, 0], ArrowDown: [-up, 0],
        PageUp: [0, -10], PageDown: [0, 10], Home: [0, -Infinity], End: [0, Infinity],
      }[event.key];
      const command = COMMANDS.find(({ keys }) => keys.includes(event.key));
      if (event.ctrlKey || event.metaKey || event.altKey || !(steps || command)) return;
      event.preventDefault();
      if (steps) this.step(steps, event.shiftKey);
      else command.run(this);
    };
  }
}

function redraw() {
  for (const panel of state.panels) panel.redraw();
  refresh();
}

function zoomIn(panel) {
  const { selection } = state, isWider = (axis) => selection?.[axis.key] && extent(shown(axis)) > 1.01 * extent(selection[axis.key]);
  const axes = axesOf(panel.grid);
  if (panel.isSquare ? axes.every(isWider) : axes.some(isWider)) panel.zoomTo(selection);
  else panel.zoomBy(0.5);
}

function showWhole() {
  state.zoom = {};
  redraw();
}

function clearSelection() {
  state.selection = state.anchor = null;
  refresh();
}

const COMMANDS = [
  { name: "Zoom in", keys: ["+", "=", "Enter"], run: zoomIn },
  { name: "Zoom out", keys: ["-"], run: (panel) => panel.zoomBy(2) },
  { name: "Whole", keys: ["0"], run: showWhole },
  { name: "Deselect", keys: ["Escape"], run: clearSelection },
];
