// Puts together the page from the JSON blocks that page.py writes.

const block = (id) => JSON.parse(document.getElementById(id).textContent);
const contents = block("contents");

const DECIBELS_SHOWN = 80, LARGE = 48, WORTH_ZOOMING = 0.4, WIDEST_TRACK = 1300, WIDEST_IMAGE = 460;
const HELP = "Drag over a picture to sum a range. Ctrl+wheel zooms, and Shift+drag pans. Keys, on a picture: arrows move, " +
  "with Shift they select; + zooms in, − out, 0 shows the whole, and Esc deselects.";

document.title = add(document.body, "h1", { textContent: contents.title }).textContent;
add(document.body, "p", { id: "setting", className: "aside", textContent: contents.setting });
for (const textContent of contents.notes) add(document.body, "p", { className: "note", textContent });
const controls = add(document.body, "div", { className: "controls" });
const pick = Object.fromEntries(["sample", "target", "quantity", "input", "channel"].map((id) => {
  const onchange = () => show(id === "channel" || id === "quantity");
  return [id, add(add(controls, "label", { textContent: id }), "select", { id, onchange })];
}));
const totals = add(document.body, "p", { id: "totals" });
const trust = add(document.body, "p", { id: "trust", className: "aside" });
const toolbar = add(document.body, "div", { id: "toolbar" });
const buttons = add(toolbar, "div", { className: "buttons" });
for (const { name, run } of COMMANDS) {
  add(buttons, "button", { textContent: name, onclick: () => run(state.active) });
}
const [readout, selected] = ["readout", "selected"].map((id) => add(toolbar, "p", { id, role: "status" }));
const panels = add(document.body, "div", { className: "panels" });
const tables = add(document.body, "div", { className: "tables" });
add(document.body, "p", { id: "help", className: "aside", textContent: HELP });
let scene, loaded = {};

// Fills a list, keeps its choice if it can, and returns that choice.
function offer(select, names, always = false) {
  const chosen = Math.max(0, select.selectedIndex);
  if (names.length !== select.length || names.some((name, n) => name !== select[n].textContent)) {
    select.replaceChildren();
    for (const textContent of names) add(select, "option", { textContent });
  }
  select.parentNode.hidden = names.length < 2 && !always;
  return (select.selectedIndex = chosen < names.length ? chosen : 0);
}

const unpacked = (level) => level && { ...level, planes: level.planes && unpack(level.planes) };

// One channel's values, in the unit that the page was written with.
function levelOf({ rows, columns, scale }, [real, imaginary]) {
  let plane = scale.unit === "value" ? real : real.map((x, i) => Math.hypot(x, imaginary?.[i] ?? 0));
  if (scale.unit === "dB") plane = plane.map((x) => Math.max(20 * Math.log10(x), scale.limits[1] - DECIBELS_SHOWN));
  return { rows, columns, ...scale, planes: [plane], about: "" };
}

// What the lists have chosen. A `channel` of null is the sum of several.
function chosenScene() {
  const id = `sample${pick.sample.selectedIndex}`, n = pick.input.selectedIndex, input = contents.inputs[n];
  if (loaded.id !== id) loaded = { id, blocks: block(id) };
  const [sample, ...targets] = loaded.blocks, grid = sample.inputs[n];
  const target = targets[offer(pick.target, targets.map(({ name }) => name), true)];
  const quantity = target.quantities[offer(pick.quantity, target.quantities.map(({ name }) => name))];
  const isBars = input.kind === "bars", count = input.channels;
  const labels = Array.from({ length: count }, (_, k) => (!isBars && input.labels?.[k]) || `channel ${k}`);
  const chosen = offer(pick.channel, count > 1 ? [`sum of ${count} channels`, ...labels] : labels);
  const channel = count > 1 ? (chosen ? chosen - 1 : null) : 0, planes = unpack(quantity.values[n]);
  const values = channel === null ? summed(planes) : planes[channel];
  const own = (stored) => (stored && channel !== null ? unpack(stored)[channel] : undefined);
  const data = channel === null ? undefined : grid.data?.map(own);
  const groups = input.groups && unpack(input.groups), output = unpacked(sample.output);
  const spans = target.place && [output.rows, output.columns].map(({ key }, k) => [key, target.place.spans[k]]);
  return {
    sample, input, grid, target, quantity, labels, channel, planes, values, data, output, isBars,
    unit: target.unit,
    peers: channel === null ? [values] : planes,
    errors: own(quantity.errors?.[n]),
    under: data ? levelOf(grid, data) : unpacked(grid.whole),
    groups: groups?.[groups.length > 1 ? channel : 0],
    allGroups: groups,
    groupValues: unpackRow(quantity.groups?.values),
    core: target.cores[n],
    place: spans && { region: Object.fromEntries(spans.filter(([, span]) => span)), mask: unpackRow(target.place.mask), grid: output },
  };
}

// The index into the explanation's own array. A sum of channels has ":" for their axes.
function indexLabel(i) {
  const { input, grid, channel } = scene, lengths = [grid.rows.length, grid.columns.length], size = lengths[0] * lengths[1];
  const [row, column] = [Math.floor(i / lengths[1]), i % lengths[1]].map((k, n) =>
    (input.wraps[n] ? (k + Math.ceil(lengths[n] / 2)) % lengths[n] : k));
  let rest = (channel ?? 0) * size + row * lengths[1] + column, passed = 1;
  const index = [];
  for (const axis of [...input.order].reverse()) {
    const length = input.shape[axis];
    index[axis] = channel === null && passed >= size && length > 1 ? ":" : rest % length;
    [rest, passed] = [Math.floor(rest / length), passed * length];
  }
  return `${input.name}[${input.shape.map((_, axis) => index[axis] ?? ":")}]`;
}

function featureName(i) {
  if (scene.isBars) return scene.input.labels?.[i] ?? indexLabel(i);
  return regionText(scene.grid, featureRegion(scene.grid, i));
}

function dataText(i) {
  const [real, imaginary] = scene.data.map((part) => part[i]);
  if (imaginary === undefined) return number(real);
  return `${number(real)}${imaginary < 0 ? "" : "+"}${number(imaginary)}j`;
}

// What a level has in a region: a class, or its mean.
function levelText(name, level, region) {
  const runs = runsIn(level, region).map(oneCell), count = runs[0].size * runs[1].size;
  if (!level.planes || runs.some((run) => run.stop <= run.first)) return "";
  if (level.classes) return `${name} ${level.classes[thinned(level.planes[0], level.columns.length, ...runs)[0]]}`;
  if (!level.unit) return "";
  const means = level.planes.map((plane, n) =>
    `${level.lines?.[n] ?? ""} ${number(sumOver(plane, level.columns.length, ...runs) / count)}`.trim());
  const unit = level.unit === "dB" ? " dB" : "";
  return `${count > 1 ? "mean " : ""}${name}${level.unit === "magnitude" ? " magnitude" : ""} ${means.join(", ")}${unit}`;
}

// The contributions in a region, with how many features they are of and, if one, its index.
function contributionsIn(region) {
  const [down, across] = runsIn(scene.grid, region), width = scene.grid.columns.length;
  const count = (down.stop - down.first) * (across.stop - across.first);
  const isOne = count === 1 && !scene.input.isPooled;
  return { count, index: isOne ? down.first * width + across.first : null, sum: sumOver(scene.values, width, down, across) };
}

function cursorText(region) {
  const { grid, errors, groups, data, quantity, unit } = scene, own = state.active?.describe?.(region);
  if (!touches(grid, region)) return `${regionText(state.active.grid, region)}: ${own || "no value"}`;
  const { count, index, sum } = contributionsIn(region), isOne = index !== null;
  if (!count) return own ?? "";
  const where = scene.isBars ? featureName(index) : regionText(grid, region) + (isOne ? ` ${indexLabel(index)}` : "");
  const error = isOne && errors ? ` ± ${number(errors[index], 2)}` : "";
  const parts = [`${isOne ? quantity.name.split(",")[0] : "sum"} ${signed(sum)}${error}${unit && ` ${unit}`}`, own];
  if (isOne && data) {
    const polar = data[1] && [Math.hypot(data[0][index], data[1][index]), Math.atan2(data[1][index], data[0][index])];
    parts.push(`input ${dataText(index)}${polar ? `, magnitude ${number(polar[0])}, phase ${number(polar[1])}` : ""}`);
  } else if (scene.under.unit !== "value" || isOne) parts.push(levelText("input", scene.under, region));
  if (isOne && groups && scene.groupValues) parts.push(`group ${groups[index]}: ${signed(scene.groupValues[groups[index]])}`);
  const holds = ({ spans }) => Object.entries(spans).every(([key, [low, high]]) =>
    !region[key] || (region[key][1] > low && region[key][0] < high));
  parts.push(...grid.annotations.filter(holds).map(({ label }) => label));
  return `${where}: ${parts.filter(Boolean).join("; ")}`;
}

function selectionText(region) {
  if (!region) return state.panels.length ? `Drag to sum a range.${isZoomed() ? " The view is zoomed in." : ""}` : "";
  if (!touches(scene.grid, region)) return `Selected in the output: ${regionText(scene.output, region)}`;
  const { count, sum } = contributionsIn(region), total = signed(contributionsIn({}).sum, SUM_DIGITS);
  if (!count) return "The selection holds no feature.";
  return `Selected ${regionText(scene.grid, region)}: sum ${signed(sum, SUM_DIGITS)} of ${total} ${scene.unit}`.trim();
}

const isZoomed = () => Object.entries(state.zoom).some(([key, span]) => extent(span) < 0.999 * extent(state.wholes[key]));

function refresh() {
  for (const panel of state.panels) panel.drawPointers();
  const hint = `Red raises the output and blue lowers it.${scene.place ? " Green marks the target." : ""}`;
  readout.textContent = state.cursor ? cursorText(state.cursor) : hint;
  if (!state.selection || scene.summedFor !== state.selection) selected.textContent = selectionText(state.selection);
  if (scene.summedFor === (scene.summedFor = state.selection)) return;
  const region = touches(scene.grid, state.selection) && state.selection;
  scene.fillChannels?.(channelSums(region || {}), region ? " in the selection" : "");
}

const channelSums = (region) =>
  Float64Array.from(scene.planes, (plane) => sumOver(plane, scene.grid.columns.length, ...runsIn(scene.grid, region)));

function pointAt(region) {
  Object.assign(state, { cursor: region, active: scene.panel });
  refresh();
}
const pointAtFeature = (i) => pointAt(featureRegion(scene.grid, i));

// Tracks fill the page's width. Images share it, and keep their shape unless they are very thin.
function sizeOf({ rows, columns }, isImage, images) {
  const page = panels.clientWidth, margins = MARGIN.left + MARGIN.right, beside = PROFILE + GAP;
  if (!isImage) {
    const width = Math.min(page, WIDEST_TRACK) - margins - (scene.input.kind === "spectrogram" ? beside : 0);
    return [Math.max(width, 100), rows.length > 1 ? 170 : 110];
  }
  const room = (across) => Math.floor((page - beside - 20 * (across - 1)) / across - margins);
  const across = [images, 2, 1].find((n) => n <= images && room(n) >= 240) ?? 1;
  const side = clamp(room(across), 100, WIDEST_IMAGE), shape = clamp(extent(rows.ends) / extent(columns.ends), 1 / 3, 3);
  const width = Math.max(side / Math.max(shape, 1), Math.min(side, 200));
  return [Math.round(width), Math.round(width * shape)];
}

function addPanels() {
  const { input, grid, under, data, channel, output, place, quantity } = scene, isImage = input.kind === "image";
  const label = channel !== null && (input.channels > 1 || input.labels) && data && scene.labels[channel];
  const titled = (...words) => words.filter(Boolean).join(", "), name = titled(`input ${input.name}`.trim(), grid.slice);
  const hasPhase = data?.[1] && grid.phases[channel], isMarkedOnInput = output && !output.planes && touches(grid, place.region);
  const images = 2 + Boolean(hasPhase) + Boolean(output && !output.isUpright && !isMarkedOnInput);

  function addPanel(id, title, own, draw, more = {}) {
    const isUpright = more.isUpright ?? !isImage;
    const marked = (panel) => {
      draw(panel);
      if (touches(own, { time: true, frequency: true })) drawAnnotations(panel, grid.annotations, id === "input-panel");
      if (place && (id !== "input-panel" || isMarkedOnInput)) drawTarget(panel, place);
    };
    const size = sizeOf(own, !isUpright, images);
    return new Panel(panels, { id, title, grid: own, size, draw: marked, isUpright, isSquare: !isUpright, ...more });
  }

  function addLevel(id, title, level, more) {
    const draw = !level.planes ? (panel) => panel.frame([0, 1]) : (panel) => (panel.isFlat ? drawLines : drawLevel)(panel, level);
    const panel = addPanel(id, titled(title, level.about), level, draw, more);
    if (level.classes || level.lines) addSwatches(panel, level.classes ?? level.lines);
  }

  const isIQ = data?.[1] && ["iq", "series"].includes(input.kind);
  addLevel("input-panel", titled(name, label), isIQ ? { ...under, planes: data, lines: ["I", "Q"], unit: "amplitude" } : under);
  if (hasPhase) {
    const phase = data[0].map((x, i) => (x || data[1][i] ? Math.atan2(data[1][i], x) : NaN));
    addLevel("phase", titled(name, label, "phase"), { ...under, planes: [phase], unit: "rad", limits: [-Math.PI, Math.PI] });
  }
  if (grid.spectrogram) addLevel("spectrogram", titled(name, "spectrogram"), unpacked(grid.spectrogram));
  if (output && !isMarkedOnInput) {
    const more = { isUpright: output.isUpright, describe: (region) => levelText("output", output, region) };
    addLevel("output", output.planes ? titled("output", output.slice) : "the target's place in the output", output, more);
  }
  const draw = (panel) => {
    (panel.isFlat ? drawSteps : drawMap)(panel, scene);
    if (scene.groups) drawGroups(panel, scene.groups);
  };
  const hasProfiles = grid.rows.length > 1 && (!isImage || Math.max(grid.rows.length, grid.columns.length) > LARGE);
  scene.panel = addPanel("contributions", titled(quantity.name, grid.slice && "summed over the slices"), grid, draw, { hasProfiles });
  if (isIQ && input.kind === "iq") addConstellation(tables, 230, data, scene.values, pointAtFeature);
}

// The smallest box that holds a group.
function groupRegion(group) {
  const { grid, allGroups } = scene, width = grid.columns.length;
  const [down, across] = [0, 1].map(() => ({ first: Infinity, stop: 0 }));
  const reachTo = (run, k) => Object.assign(run, { first: Math.min(run.first, k), stop: Math.max(run.stop, k + 1) });
  for (const plane of allGroups) {
    plane.forEach((own, i) => own === group && reachTo(down, Math.floor(i / width)) && reachTo(across, i % width));
  }
  return down.stop ? regionOf(grid, down, across) : null;
}

function addTables() {
  const { sample, input, values, labels, isBars, errors, data, quantity: { groups, sums } } = scene;
  const choice = (select, offset) => (k) => {
    select.selectedIndex = k + offset;
    select.onchange();
    tables.querySelector(`#${select.id}s`).querySelector(`[data-row='${k}']`)?.focus({ preventScroll: true });
  };
  if (groups) {
    const name = (_, place) => groups.names[place];
    const point = (group) => {
      pointAt(!isBars && scene.allGroups ? groupRegion(group) : null);
      readout.textContent = `group ${name(group, groups.listed.indexOf(group))}: ${signed(scene.groupValues[group])}`;
    };
    const found = { values: scene.groupValues, errors: unpackRow(groups.errors), rows: groups.listed };
    addTable(tables, { id: "groups", caption: "groups", ...found, name, point });
  }
  if (contents.inputs.length > 1) {
    const own = unpackRow(sums), name = (k) => contents.inputs[k].name;
    addTable(tables, { id: "inputs", caption: "sum by input", values: own, rows: listed(own, MAX_BARS), name, choose: choice(pick.input, 0) });
  }
  if (input.channels > 1) {
    const own = channelSums({}), found = { values: own, rows: listed(own, MAX_BARS), name: (k) => labels[k] };
    scene.fillChannels = addTable(tables, { id: "channels", caption: "sum by channel", ...found, choose: choice(pick.channel, 1) });
  }
  const rows = isBars ? listed(values, MAX_BARS) : strongest(values, ROWS_LISTED);
  const name = (i) => featureName(i) + (isBars && data ? ` = ${dataText(i)}` : "");
  const caption = input.isPooled ? "cells" : scene.channel === null ? "positions" : "features";
  addTable(tables, { id: "features", caption, values, rows, name, errors, point: pointAtFeature });
  if (sample.scores) {
    const own = unpackRow(sample.scores.values), label = (k) => sample.scores.names[k];
    addTable(tables, { id: "scores", caption: "highest outputs", values: own, rows: [...own.keys()], name: label });
  }
}

// Around the contributions and their target, if those fill a small part.
function startingRegion() {
  const { core, grid, place, panel } = scene, axes = panel.isSquare ? [grid.rows, grid.columns] : [grid.columns];
  if (!core || !(panel.isSquare || grid.columns.key === "time")) return {};
  const spans = axes.map((axis) => {
    const own = core[axis === grid.rows ? 0 : 1], span = joined(own, place?.region[axis.key] ?? own);
    return fitted(middle(span), Math.max(1.3 * extent(span), LARGE * axis.step), state.wholes[axis.key]);
  });
  const isSmall = axes.every((axis, n) => extent(spans[n]) < WORTH_ZOOMING * extent(axis.ends));
  return isSmall ? Object.fromEntries(axes.map(({ key }, n) => [key, spans[n]])) : {};
}

function show(keepsView = false) {
  // The page keeps its height while it is rebuilt, or it would scroll.
  document.body.style.minHeight = `${scrollY + innerHeight - 32}px`;
  scene = chosenScene();
  Object.assign(state, { panels: [], wholes: {}, cursor: null, anchor: null }, keepsView ? {} : { zoom: {}, selection: null });
  totals.textContent = `${scene.target.name}: ${scene.quantity.totals}`;
  trust.textContent = scene.target.trust;
  panels.replaceChildren();
  tables.replaceChildren();
  if (!scene.isBars) addPanels();
  addTables();
  Object.assign(state, { active: scene.panel, summedKeys: axesOf(scene.grid).map(({ key }) => key) });
  for (const button of buttons.children) button.disabled = scene.isBars;
  if (keepsView || scene.isBars) redraw();
  else scene.panel.zoomTo(startingRegion());
}

offer(pick.sample, contents.samples, true);
offer(pick.input, contents.inputs.map((input) => input.name));
show();

let laidOutFor = panels.clientWidth;
addEventListener("resize", () => laidOutFor === (laidOutFor = panels.clientWidth) || show(true));
